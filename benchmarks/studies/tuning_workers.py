"""Time the same search with one worker and with two. It needs two idle cores.

python -m benchmarks.studies.tuning_workers
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.records import RESULTS
from sb3_extra import tune

# Random sampling without pruning makes the trials the same, whatever the order in which they end.
SEARCH = {"n_timesteps": 2_000, "n_evaluations": 2, "eval_episodes": 2, "sampler": "random", "pruner": "none"}
RECHECK = {"n_top": 1, "n_seeds": 2}


def timed_search(n_trials: int, n_jobs: int, seed: int) -> tuple[float, list[float | None]]:
    """The seconds of a whole call, with its recheck and its report, and each trial's score."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"n_jobs": n_jobs, "seed": seed, "log_folder": scratch, "device": "cpu", "plots": False, "verbose": 0}
        start = time.perf_counter()
        result = tune("reinforce", "CartPole-v1", n_trials, **SEARCH, **RECHECK, **options)
        return time.perf_counter() - start, [trial.value for trial in result.study.trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n-trials", type=int, default=20)
    parser.add_argument("--seed", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=RESULTS / "tuning_workers.json")
    args = parser.parse_args()
    timed_search(1, 2, 0)  # Pays for the imports.
    rows = []
    for seed in args.seed:
        (one, scores), (two, same) = (timed_search(args.n_trials, n_jobs, seed) for n_jobs in (1, 2))
        if scores != same:
            raise SystemExit("The two searches ran different trials, so their times can't be compared.")
        rows.append(
            {"seed": seed, "one_worker_s": round(one, 2), "two_workers_s": round(two, 2), "ratio": round(one / two, 3)}
        )
        print(rows[-1], flush=True)
    args.out.write_text(json.dumps({"n_trials": args.n_trials, "search": SEARCH | RECHECK, "runs": rows}) + "\n")


if __name__ == "__main__":
    main()
