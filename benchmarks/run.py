"""Train agents on tasks over seeds, to a threshold, one fresh process and one torch thread per run.

python -m benchmarks.run --agent sb3_extra.SDAC zoo.sac zoo.tqc --task Pendulum-v1 --seed 0 1 2
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from benchmarks.records import RACE_RESULTS
from benchmarks.tasks import TASKS

ONE_THREAD = {"OMP_NUM_THREADS": "1", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--agent", nargs="+", required=True, help="package.Class, or zoo.name, sbx.name or tianshou.sac for rl-zoo's config")
    add("--task", nargs="+", required=True, choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    add("--seed", nargs="+", type=int, default=[0, 1, 2])
    add("--set", nargs="+", default=[], metavar="KEY=EXPR", help="constructor arguments, and those that agents.py takes out")
    add("--label", default="", help="names this variant in file names and reports")
    add("--steps", type=int, help="the step budget (default: the task's)")
    add("--seconds", type=float, help="stop a run after this much training time")
    add("--threshold", type=float, help="the score to reach (default: the task's)")
    add("--eval-every", type=int, help="steps between evaluations (default: the task's)")
    add("--eval-episodes", type=int, help="episodes per evaluation, 0 to measure speed alone (default: the task's)")
    add("--keep-going", action="store_true", help="train on after the threshold")
    add("--one-process", action="store_true", help="run them all in this process, which saves the imports")
    add("--checkpoints", type=Path, metavar="FOLDER", help="write checkpoints of our agents there, a folder for each run")
    add("--out", type=Path, default=RACE_RESULTS)
    return parser.parse_args(argv)


def make_spec(args: argparse.Namespace, task_id: str, seed: int, agent: str) -> dict[str, Any]:
    task = TASKS[task_id]
    return {
        "agent": agent,
        "label": args.label,
        "task": task_id,
        "seed": seed,
        "settings": dict(item.split("=", 1) for item in args.set),
        "steps": args.steps or task.budget,
        "seconds": args.seconds,
        "threshold": task.threshold if args.threshold is None else args.threshold,
        "eval_every": args.eval_every or task.eval_every,
        "eval_episodes": task.eval_episodes if args.eval_episodes is None else args.eval_episodes,
        "keep_going": args.keep_going,
    }


def result_path(out: Path, spec: dict[str, Any]) -> Path:
    name = "-".join(filter(None, [spec["agent"], spec["label"], f"seed{spec['seed']}"]))
    return out / spec["task"].replace("/", "-") / f"{name}.json"


def run_here(spec_json: str, path: str, checkpoints: str | None = None) -> None:
    """The body of one run's process. The result appears whole or not at all."""
    from benchmarks.measure import measure

    partial = Path(path + ".partial")
    partial.write_text(json.dumps(measure(json.loads(spec_json), checkpoints)) + "\n")
    partial.replace(path)


def main(argv: list[str] | None = None) -> int:
    args, failures = parse(argv), 0
    for task_id, seed, agent in itertools.product(args.task, args.seed, args.agent):
        spec = make_spec(args, task_id, seed, agent)
        path = result_path(args.out, spec)
        if path.exists():
            if json.loads(path.read_text())["spec"] != spec:
                sys.exit(f"{path} holds a run with other settings. Give this one its own --label, or delete the file.")
            print(f"{path.stem} on {task_id}: already measured")
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoints = [str(result_path(args.checkpoints, spec).with_suffix(""))] if args.checkpoints else []
        arguments = [json.dumps(spec), str(path), *checkpoints]
        code = "import sys, benchmarks.run as run; run.run_here(*sys.argv[1:])"
        if args.one_process:
            run_here(*arguments)
        elif subprocess.run([sys.executable, "-c", code, *arguments], env=os.environ | ONE_THREAD, stdout=DEVNULL).returncode:
            failures += 1
            print(f"{path.stem} on {task_id}: failed", flush=True)
            continue
        result = json.loads(path.read_text())
        outcome = f"reached {result['reached']}" if result["reached"] else f"ended {result['total']}"
        print(f"{path.stem} on {task_id}: {outcome}, final score {result['final_score']}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
