"""Tune a poor config, then train it and the winner on seeds that neither the search nor its recheck has seen.

python -m benchmarks.studies.tuning_gain
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import torch as th

from benchmarks.records import RESULTS
from sb3_extra import tune
from sb3_extra.cli import main as command_line
from sb3_extra.evaluation.intervals import margin
from sb3_extra.zoo.config.yaml_io import dump_yaml

ALGO, ENV = "reinforce", "CartPole-v1"
POOR = {"n_timesteps": 10_000, "learning_rate": 3e-4, "gamma": 0.9, "n_episodes": 16, "ent_coef": 0.05}
SEARCH = {"n_trials": 30, "n_evaluations": 4, "eval_episodes": 3, "seed": 100}


def run_command(*words: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if command_line([str(word) for word in words]):
            raise SystemExit(f"{words} failed")
    return output.getvalue()


def held_out_score(config: Path, seed: int, logs: Path) -> float:
    """Through the command line, as a user would take the config."""
    run_command("train", "--algo", ALGO, "--env", ENV, "-conf", config, "--seed", seed, "--eval-freq", -1, "-f", logs)
    return json.loads(run_command("eval", logs, "--episodes", 10, "--seed", 1000 + seed, "--json"))["mean"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", nargs="+", type=int, default=list(range(10)), help="the held-out seeds")
    parser.add_argument("--out", type=Path, default=RESULTS / "tuning_gain.json")
    args = parser.parse_args()
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        start = Path(scratch, "poor.yml")
        start.write_text(dump_yaml({ENV: POOR}))
        result = tune(ALGO, ENV, conf_file=start, log_folder=scratch, device="cpu", **SEARCH)
        trials = [[trial.state.name, trial.value] for trial in result.study.trials]
        scores = {
            name: [held_out_score(config, seed, Path(scratch, name)) for seed in args.seed]
            for name, config in (("start", start), ("winner", result.config_path))
        }
    gains = np.subtract(scores["winner"], scores["start"])
    record = {
        "algo": ALGO,
        "env": ENV,
        "start": POOR,
        "search": SEARCH,
        "trials": trials,
        "recheck": result.scores,
        "winner": {"name": result.winner, "config": result.config},
        "held_out": {"seeds": args.seed, **scores, "gain": gains.mean(), "margin": margin(gains)},
    }
    args.out.write_text(json.dumps(record) + "\n")
    for name, values in (*scores.items(), ("gain", gains)):
        print(f"{name} on held-out seeds: {np.mean(values):.1f} +/- {margin(values):.1f}")


if __name__ == "__main__":
    main()
