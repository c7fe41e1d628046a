"""Several training runs at once, each in a process of its own. The same command goes on where it was stopped."""

import argparse
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_extra.cli.options import add_task_arguments, resolve_task, set_up_process
from sb3_extra.cli.parsing import at_least, refuse_unused
from sb3_extra.cli.single import (
    add_run_arguments,
    check_run_flags,
    choose_seed,
    fingerprint,
    resume_run,
    run_settings,
    train_run,
)
from sb3_extra.common.saving.secrets import redact
from sb3_extra.zoo.run.runs import Run


def add_batch_arguments(parser: argparse.ArgumentParser) -> None:
    """``train``'s flags, with several algorithms and environments."""
    add_task_arguments(parser, several=("algo", "env", "seed"))
    parser.add_argument("--n-jobs", type=at_least(1), metavar="N", help="runs at once (default: one for each core)")
    add_run_arguments(parser)


@dataclass
class Job:
    """The flags and the config of one run."""

    args: argparse.Namespace
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.args.algo} on {self.args.env} with seed {self.args.seed}"

    def find(self) -> Run | None:
        """The run that has got furthest with the same flags and config."""
        wanted, files = fingerprint(self.args, self.settings), Path(self.args.log_folder, self.args.algo).glob("*/*/args.yml")
        runs = [Run.at(path.parents[1]) for path in files if wanted.encode() in path.read_bytes()]
        return max(runs, key=lambda run: (not run.unfinished(), run.checkpoints.is_dir(), run.number), default=None)

    def stopped(self) -> Run | None:
        """The run to go on with. A checkpoint holds code, so one that was written elsewhere needs trust."""
        from sb3_extra.common.checkpoint.folder import checkpoints, written_here

        if (run := self.find()) is None or not checkpoints(run.checkpoints):
            return None
        if not (self.args.allow_pickle or written_here(run.checkpoints)):
            raise ValueError(
                f"{run.folder} has a checkpoint that was copied here or changed, and going on from it runs the code that it "
                "holds. Pass --allow-pickle if you trust it, or delete the folder."
            )
        return run

    def work(self, report: Callable[[tuple[int, str]], None]) -> None:
        from sb3_extra.zoo.config.environments import find_env
        from sb3_extra.zoo.registry import find_algorithm

        set_up_process(self.args)
        find_algorithm(self.args.algo), find_env(self.args.env)  # A spawned process has registered neither.
        if run := self.stopped():
            resume_run(run, self.args, self.settings, report)
        else:
            train_run(self.args, self.settings, report)


def jobs_for(args: argparse.Namespace, settings: dict[str, Any], seeds: list[int]) -> list[Job]:
    refuse_unused(args, ["progress", *["verbose"] * bool(args.verbose)], "with several runs, which -tb can log")
    quiet = {"verbose": 0, "progress": False}
    return [
        Job(argparse.Namespace(**vars(args) | quiet | {"seed": choose_seed(seed)}), settings) for seed in dict.fromkeys(seeds)
    ]


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """Each algorithm on each environment, seed by seed, so that a batch that is stopped has about as many runs of each."""
    jobs = []
    for algo, env in itertools.product(dict.fromkeys(args.algo or [None]), dict.fromkeys(args.env or [None])):
        task = argparse.Namespace(**vars(args) | {"algo": algo, "env": env})
        resolve_task(task)
        jobs += jobs_for(task, run_settings(task)[0], args.seed)
    check_run_flags(args, [job.args.algo for job in jobs])
    # Two spellings of a name are one algorithm, whose runs must not count twice.
    return sorted({str(job): job for job in jobs}.values(), key=lambda job: args.seed.index(job.args.seed))


def run_jobs(jobs: list[Job], n_jobs: int | None, quiet: bool) -> list[Run]:
    """The finished run of each job. One that fails is named and left out."""
    import psutil

    from sb3_extra.common.evaluation.live import LiveLine
    from sb3_extra.zoo.run.processes import Ended, Pool

    waiting = [index for index, job in enumerate(jobs) if (run := job.find()) is None or run.unfinished()]
    n_stopped, n_jobs = sum(bool(jobs[index].stopped()) for index in waiting), n_jobs or psutil.cpu_count(logical=False) or 1
    counts = f"{len(jobs) - len(waiting)} have finished before and {n_stopped} go on from a checkpoint"
    print(f"{len(jobs)} runs, of which {counts}. Up to {n_jobs} train at once.", flush=True)
    n_ended = 0
    with LiveLine("train", len(waiting), unit="runs") as line, contextlib.closing(Pool()) as pool:
        try:
            while waiting or pool.running:
                while waiting and len(pool.running) < n_jobs:
                    pool.start(index := waiting.pop(0), jobs[index].work)
                for index, message in pool.messages():
                    if isinstance(message, Ended):
                        n_ended += 1
                        line.say(_outcome(jobs[index], message.failure))
                    elif not quiet and index == min(pool.running):
                        line.update(n_ended, ", ".join(filter(None, [f"{jobs[index]} at step {message[0]:,}", message[1]])))
        finally:
            if pool.running:  # After Ctrl-C, each run writes its checkpoint. A second Ctrl-C doesn't wait for that.
                pool.interrupt()
                line.say("The same command goes on from here.")
    return [run for job in jobs if (run := job.find()) is not None and not run.unfinished()]


def _outcome(job: Job, failure: str | None) -> str:
    run = job.find()
    if failure or run is None or not run.summary.is_file():
        return f"\n{job} failed: {redact(failure, job.args.secrets)}" if failure else f"\n{job} has ended."
    return f"\n{job}:\n{run.summary.read_text(encoding='utf-8').rstrip()}"
