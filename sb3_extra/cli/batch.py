"""Several training runs at once, each in a process of its own. The same command goes on where it was stopped."""

import argparse
import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from rl_zoo3.utils import ALGOS

from sb3_extra.checkpoint.folder import checkpoints, written_here
from sb3_extra.cli.parsing import refuse_unused
from sb3_extra.cli.run_flags import check_run_flags, choose_seed, fingerprint, run_settings
from sb3_extra.cli.task import resolve_task, set_up_process
from sb3_extra.cli.training import Training
from sb3_extra.evaluation.live import LiveLine
from sb3_extra.saving.secrets import redact
from sb3_extra.zoo.config.environments import default_timesteps, find_env
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.processes import Ended, Pool
from sb3_extra.zoo.run.runs import Run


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
        if (run := self.find()) is None or not checkpoints(run.checkpoints):
            return None
        if not (self.args.allow_pickle or written_here(run.checkpoints)):
            raise ValueError(
                f"{run.folder} has a checkpoint that was copied here or changed, and going on from it runs the code that it "
                "holds. Pass --allow-pickle if you trust it, or delete the folder."
            )
        return run

    def work(self, send: Callable[[str], None]) -> None:
        set_up_process(self.args)
        # A spawned process has registered neither.
        find_algorithm(self.args.algo)
        find_env(self.args.env)
        training = Training(self.args, self.settings, send)
        if run := self.stopped():
            training.resume(run)
        else:
            training.start()


def jobs_for(args: argparse.Namespace, settings: dict[str, Any], seeds: list[int]) -> list[Job]:
    refuse_unused(args, ["progress", "verbose"] if args.verbose else ["progress"], "with several runs, which -tb can log")
    quiet = {"verbose": 0, "progress": False}
    return [Job(argparse.Namespace(**vars(args) | quiet | {"seed": choose_seed(seed)}), settings) for seed in seeds]


def _level(jobs: list[Job]) -> None:
    """Give the algorithms on one environment the same task and the same budget, which their own configs may not."""
    # Whether the game or a wrapper skips an Atari game's frames makes no other task.
    tasks = [{"cost_limit": job.settings.get("cost_limit"), **(job.settings.get("env_kwargs") or {})} for job in jobs]
    for job, task in zip(jobs, tasks, strict=True):
        if names := [name for name in task | tasks[0] if task.get(name) != tasks[0].get(name) and name != "frameskip"]:
            raise ValueError(
                f"The configs of {jobs[0].args.algo} and {job.args.algo} differ in `{names[0]}`, so their scores on "
                f"{job.args.env} would be of different tasks. Give both the same, as with --env-kwargs or --cost-limit."
            )
    if not jobs[0].args.minutes:
        budgets = {job.settings.get("n_timesteps") or default_timesteps(ALGOS[job.args.algo]) for job in jobs}
        for job in jobs:
            job.settings["n_timesteps"] = min(budgets)
        if len(budgets) > 1:
            print(f"Each run on {job.args.env} takes {min(budgets):,} steps, the least of the configs. -n sets another.")


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """Each algorithm on each environment, seed by seed, so that a batch that is stopped has about as many runs of each."""
    jobs = []
    for algo, env in itertools.product(dict.fromkeys(args.algo or [None]), dict.fromkeys(args.env or [None])):
        task = argparse.Namespace(**vars(args) | {"algo": algo, "env": env})
        resolve_task(task)
        jobs += jobs_for(task, run_settings(task)[0], args.seed)
    check_run_flags(args, [job.args.algo for job in jobs])
    for env in dict.fromkeys(job.args.env for job in jobs):
        _level([job for job in jobs if job.args.env == env])
    # Two spellings of a name are one algorithm, whose runs must not count twice.
    return sorted({str(job): job for job in jobs}.values(), key=lambda job: args.seed.index(job.args.seed))


def run_jobs(jobs: list[Job], n_jobs: int | None, quiet: bool) -> list[Run]:
    """The finished run of each job. One that fails is named and left out."""
    waiting = [index for index, job in enumerate(jobs) if (run := job.find()) is None or run.unfinished()]
    n_stopped, n_jobs = sum(bool(jobs[index].stopped()) for index in waiting), n_jobs or psutil.cpu_count(logical=False) or 1
    counts = f"{len(jobs) - len(waiting)} have finished before and {n_stopped} go on from a checkpoint"
    print(f"{len(jobs)} runs, of which {counts}. Up to {n_jobs} train at once.", flush=True)
    n_ended, n_runs = 0, len(waiting)
    with contextlib.closing(LiveLine("train")) as line, contextlib.closing(Pool()) as pool:
        try:
            while waiting or pool.running:
                while waiting and len(pool.running) < n_jobs:
                    pool.start(index := waiting.pop(0), jobs[index].work)
                for index, message in pool.messages():
                    if isinstance(message, Ended):
                        n_ended += 1
                        line.say(_outcome(jobs[index], message.failure))
                    elif not quiet and index == min(pool.running) and line.is_due():
                        line.draw(f"{n_ended}/{n_runs} runs", f"{jobs[index]} at {message}")
        finally:
            if pool.running:  # After Ctrl-C, each run writes its checkpoint. A second Ctrl-C doesn't wait for that.
                pool.interrupt()
                line.say("The same command goes on from here.")
    return [run for job in jobs if (run := job.find()) is not None and not run.unfinished()]


def _outcome(job: Job, failure: str | None) -> str:
    if failure:
        return f"\n{job} failed: {redact(failure, job.args.secrets)}"
    if (run := job.find()) is None or not run.summary.is_file():
        return f"\n{job} has ended."
    return f"\n{job}:\n{run.summary.read_text(encoding='utf-8').rstrip()}"
