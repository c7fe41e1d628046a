"""Train an algorithm's defaults on each task of its suite, and print one table.

The first call copies the code into FOLDER and every run uses that copy, so you can go on editing. Each result is written as
its run ends. The same command again makes only the runs that are missing.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.suite.job import Job
from benchmarks.suite.table import read_results, table
from benchmarks.suite.tasks import SUITES

_ROOT = Path(__file__).parents[2]


def freeze(folder: Path, experiment: dict[str, object]) -> Path:
    """The folder's copy of the code. A folder holds one experiment, so that a table never mixes two."""
    code, record = folder / "code", folder / "experiment.json"
    if not record.exists():
        skipped = shutil.ignore_patterns("results", "__pycache__")
        for package in ("sb3_extra", "benchmarks"):
            shutil.copytree(_ROOT / package, code / package, ignore=skipped, dirs_exist_ok=True)
        record.write_text(json.dumps(experiment))
    if json.loads(record.read_text()) != experiment:
        raise SystemExit(f"{folder} holds the runs of {record.read_text()}. Give another folder.")
    return code


def work(job: Job, folder: Path, code: Path) -> bool:
    """Whether the run gave a result. Its output goes to a log beside that."""
    command = [sys.executable, "-m", "benchmarks.suite.job", json.dumps(job), str(folder)]
    variables = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1", "MUJOCO_GL": "disable"}
    log = job.path(folder).with_suffix(".log")
    with log.open("w") as output:
        failed = subprocess.run(command, cwd=code, env=variables, stdout=output, stderr=output, check=False).returncode
    outcome = f"failed, see {log}" if failed else f"{json.loads(job.path(folder).read_text())['score']:.4g}"
    print(f"{job.task}, seed {job.seed}: {outcome}", flush=True)
    return not failed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.suite", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the copy of the code and the results")
    parser.add_argument("--algorithm", choices=SUITES, default="SDAC")
    parser.add_argument("--tasks", nargs="*", help="by default all; with no name, only the table is printed")
    parser.add_argument("--seeds", nargs="+", type=int, help="by default 4 5 6, which are for reports: tune on those from 100")
    parser.add_argument("--quick", action="store_true", help="some tasks, fewer steps and seed 100: under ten minutes")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="arguments, as Python literals")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="runs at a time, each on one thread")
    args = parser.parse_args(argv)

    suite, folder = SUITES[args.algorithm], args.folder.resolve()
    steps = {name: count for name, task in suite.items() if (count := task.quick_steps if args.quick else task.steps)}
    names = list(steps) if args.tasks is None else args.tasks
    if unknown := set(names) - set(steps):
        parser.error(f"no task {', '.join(sorted(unknown))}. There are {', '.join(steps)}.")
    code = freeze(folder, {"algorithm": args.algorithm, "quick": args.quick, "set": args.set})
    seeds = args.seeds or ([100] if args.quick else [4, 5, 6])
    jobs = [Job(args.algorithm, name, steps[name], seed, args.set) for seed in seeds for name in names]
    with ThreadPoolExecutor(args.workers) as pool:
        succeeded = list(pool.map(lambda job: job.path(folder).exists() or work(job, folder, code), jobs))
    print(table(args.algorithm, read_results(folder)))
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
