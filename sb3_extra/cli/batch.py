"""Several training runs at once, each in a process of its own. The same command goes on where it was stopped."""

import argparse
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from sb3_extra.cli.options import add_task_arguments, resolve_task, set_up_process
from sb3_extra.cli.parsing import at_least, name_unused
from sb3_extra.cli.single import (
    OF_THE_MOMENT,
    add_run_arguments,
    check_run_flags,
    choose_seed,
    fingerprint,
    resume_run,
    run_settings,
    train_run,
)
from sb3_extra.zoo.run.runs import Run

_POLL_SECONDS = 0.25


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

    def work(self, send: Callable[[tuple[int, str]], None]) -> None:
        from sb3_extra.zoo.config.environments import find_env
        from sb3_extra.zoo.registry import find_algorithm

        def report(steps: int, scores: str) -> None:
            send((steps, scores))

        set_up_process(self.args)
        find_algorithm(self.args.algo), find_env(self.args.env)  # A spawned process has registered neither.
        if (run := self.find()) is not None and any(run.checkpoints.glob("*/checkpoint.json")):
            resume_run(run, {name: getattr(self.args, name) for name in OF_THE_MOMENT}, report)
        else:
            train_run(self.args, self.settings, report)


def jobs_for(args: argparse.Namespace, settings: dict[str, Any], seeds: list[int]) -> list[Job]:
    if args.verbose or args.progress:
        name_unused(args, ["verbose", "progress"], "with several runs. -tb logs each of them")
    quiet = {"verbose": 0, "progress": False}
    return [
        Job(argparse.Namespace(**vars(args) | quiet | {"seed": choose_seed(seed)}), settings) for seed in dict.fromkeys(seeds)
    ]


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """Each algorithm on each environment, seed by seed, so that a batch that is stopped has about as many runs of each."""
    check_run_flags(args)
    jobs = []
    for algo, env in itertools.product(dict.fromkeys(args.algo or [None]), dict.fromkeys(args.env or [None])):
        task = argparse.Namespace(**vars(args) | {"algo": algo, "env": env})
        resolve_task(task)
        jobs += jobs_for(task, run_settings(task)[0], args.seed)
    return sorted(jobs, key=lambda job: args.seed.index(job.args.seed))


def run_jobs(jobs: list[Job], n_jobs: int | None, quiet: bool) -> list[Run]:
    """The finished run of each job. One that fails is named and left out."""
    import psutil

    from sb3_extra.common.evaluation.live import LiveLine
    from sb3_extra.zoo.run.processes import Subprocess

    waiting = [index for index, job in enumerate(jobs) if (run := job.find()) is None or run.unfinished()]
    n_jobs = n_jobs or psutil.cpu_count(logical=False) or 1
    print(
        f"{len(jobs)} runs, of which {len(jobs) - len(waiting)} have finished before. Up to {n_jobs} train at once.",
        flush=True,
    )
    steps, scores, running = dict.fromkeys(waiting, 0), dict.fromkeys(waiting, ""), dict[int, Subprocess]()
    with LiveLine("train", sum(jobs[index].settings["n_timesteps"] for index in waiting)) as line:
        try:
            while waiting or running:
                while waiting and len(running) < n_jobs:
                    index = waiting.pop(0)
                    running[index] = Subprocess(jobs[index].work)
                wait([process.connection for process in running.values()], _POLL_SECONDS)
                for index, process in list(running.items()):
                    steps[index], scores[index] = [(steps[index], scores[index]), *process.receive()][-1]
                    if process.finished:
                        running.pop(index).stop()
                        steps[index] = jobs[index].settings["n_timesteps"]
                        line.say(_outcome(jobs[index], process.failure))
                if not quiet:
                    texts = (f"{jobs[i].args.algo} seed {jobs[i].args.seed}: {scores[i]}" for i in running if scores[i])
                    line.update(sum(steps.values()), next(texts, ""))
        finally:
            _let_them_save(list(running.values()))
    return [run for job in jobs if (run := job.find()) is not None and not run.unfinished()]


def _outcome(job: Job, failure: str | None) -> str:
    run = job.find()
    if failure or run is None or not run.summary.is_file():
        return f"\n{job} failed: {failure}" if failure else f"\n{job} has ended."
    return f"\n{job}:\n{run.summary.read_text(encoding='utf-8').rstrip()}"


def _let_them_save(processes: list[Any]) -> None:
    """After Ctrl-C, each run writes its checkpoint. A second Ctrl-C doesn't wait for that."""
    try:
        for process in processes:
            process.interrupt()
        while not all(process.finished for process in processes):
            time.sleep(_POLL_SECONDS)
            for process in processes:
                process.receive()
    finally:
        for process in processes:
            process.stop()
    if processes:
        print("\nThe same command goes on from here.")
