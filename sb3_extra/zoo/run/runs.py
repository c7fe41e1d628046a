"""Find and read the folders that ``train`` and rl-zoo write: ``LOG_FOLDER/ALGO/ENV_1/``."""

import json
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from sb3_extra.common.checks import nearest
from sb3_extra.zoo.config.yaml_io import read_yaml

#: The flags that bear on what a run learns or scores, beside its config and its seed.
_DEFINING_FLAGS = ("release", "minutes", "trained_agent", "demos", "eval_env_kwargs")


def plain_attributes(model: Path) -> dict[str, Any]:
    """What any SB3 zip holds as JSON."""
    with zipfile.ZipFile(model) as archive:
        return json.loads(archive.read("data"))


class Run:
    """The files of one run.

    :param params: The subfolder that is named after the environment and holds the config.
    :param args: The command line's arguments.
    :param is_trusted: Whether the Python objects in its files are rebuilt, which runs code.
    """

    def __init__(self, folder: Path, params: Path, args: dict[str, Any], is_trusted: bool = False) -> None:
        self.folder, self.params, self.args, self.is_trusted = folder, params, args, is_trusted
        self.algo: str = args.get("algo", folder.resolve().parent.name)
        self.env_id = str(args.get("env") or params.name)
        self.seed: int | None = args.get("seed")
        numbered = re.match(rf"{re.escape(params.name)}_(\d+)", folder.name)
        self.number = int(numbered[1]) if numbered else 0
        self.final_model, self.final_statistics = folder / f"{params.name}.zip", params / "vecnormalize.pkl"
        self.best_model, self.best_statistics = folder / "best_model.zip", params / "best_vecnormalize.pkl"
        self.evaluations, self.checkpoints = folder / "evaluations.npz", folder / "checkpoints"
        #: Written when the run has ended: the report as text, and its numbers if the run was evaluated.
        self.summary, self.report = folder / "summary.txt", folder / "report.json"

    @classmethod
    def at(cls, folder: Path) -> "Run":
        found = sorted(folder.glob("*/args.yml"))
        if not found:
            raise ValueError(f"{folder} is not a run's folder. `train` makes folders such as logs/sdac/Pendulum-v1_1.")
        args = read_yaml(found[0], skip_objects=True) or {}
        if not isinstance(args, dict):
            raise ValueError(f"{found[0]} doesn't hold a run's arguments.")
        return cls(folder, found[0].parent, args)

    @classmethod
    def around(cls, model: Path) -> "Run | None":
        """The run that wrote a zip, if that still lies in its folder under its name."""
        run = cls.at(model.parent) if any(model.parent.glob("*/args.yml")) else None
        return run if run and model in (run.final_model, run.best_model, *run.snapshots().values()) else None

    def trusted(self) -> "Run":
        objects = yaml.unsafe_load((self.params / "args.yml").read_bytes()) if self.params.is_dir() else {}
        return Run(self.folder, self.params, dict(objects or self.args) | {"env": self.env_id}, is_trusted=True)

    def settings(self) -> dict[str, Any]:
        """The config that it ran with."""
        path, settings = self.params / "config.yml", {}
        if self.params.is_dir():
            settings = yaml.unsafe_load(path.read_bytes()) if self.is_trusted else read_yaml(path, skip_objects=True)
        if not isinstance(settings, dict):
            raise ValueError(f"{path} doesn't hold a run's config.")
        return dict(settings) | ({"env_kwargs": self.args["env_kwargs"]} if self.args.get("env_kwargs") else {})

    def variant(self) -> dict[str, Any]:
        """All that two runs must share to be seeds of one experiment, apart from the algorithm and the environment's id."""
        # rl-zoo leaves -n out of the config.
        budget = {"n_timesteps": steps} if (steps := self.args.get("n_timesteps") or 0) > 0 else {}
        return self.settings() | budget | {name: self.args[name] for name in _DEFINING_FLAGS if self.args.get(name)}

    def snapshot_files(self, step: int) -> tuple[Path, Path]:
        """A model of ``--save-freq``, and its ``VecNormalize``."""
        return self.folder / f"rl_model_{step}_steps.zip", self.folder / f"rl_model_vecnormalize_{step}_steps.pkl"

    def snapshots(self) -> dict[int, Path]:
        """The models that ``--save-freq`` wrote, by step."""
        return {int(path.name.split("_")[-2]): path for path in self.folder.glob("rl_model_[0-9]*_steps.zip")}

    def statistics(self, model: Path) -> Path:
        """The ``VecNormalize`` that goes with one of its models. rl-zoo keeps only the latest."""
        own = {path.name: self.snapshot_files(step)[1] for step, path in self.snapshots().items()}
        path = (own | {self.best_model.name: self.best_statistics}).get(model.name, self.final_statistics)
        return path if path.is_file() else self.final_statistics

    def unfinished(self) -> str | None:
        """How far it has come, unless it has ended. A run that is stopped saves a final model too."""
        if not self.final_model.is_file():
            return "hasn't finished"
        if self.summary.is_file():
            return None
        steps, total = self.progress()
        budget = "" if self.args.get("minutes") else f" of {total:,}"
        return f"was stopped at step {steps:,}{budget}" if steps < total or self.checkpoints.is_dir() else None

    def progress(self) -> tuple[int, int]:
        """The steps that the final model has taken, and those that it was to take."""
        attributes = plain_attributes(self.final_model)
        return attributes["num_timesteps"], attributes["_total_timesteps"]


def find_runs(folders: list[Path], algos: list[str] | None = None, env_ids: list[str] | None = None) -> list[Run]:
    """The runs in log folders, algorithms' folders or runs' own, oldest first. At least one."""
    files: dict[Path, Path] = {}
    for folder in folders:
        found = [path for depth in range(1, 4) for path in folder.glob("*/" * depth + "args.yml")]
        if not found:
            problem = "are no runs in" if folder.is_dir() else "is no folder"
            raise ValueError(f"There {problem} {folder}. Train first, or name the log folder with -f.")
        files |= {path.resolve(): path for path in found}
    runs = []
    for path in sorted(files.values(), key=lambda path: (path.stat().st_mtime, path)):
        try:
            runs.append(Run.at(path.parents[1]))
        except ValueError as error:
            if len(files) == 1:
                raise
            warnings.warn(f"{path.parents[1]} is left out: {error}", stacklevel=2)
    runs = _chosen(runs, algos, lambda run: run.algo)
    return _chosen(runs, env_ids, lambda run: run.env_id)


def _chosen(runs: list[Run], names: list[str] | None, name_of: Callable[[Run], str]) -> list[Run]:
    """Those with one of the names, in any letter case. Without names, all."""
    present = sorted(set(map(name_of, runs)))
    for name in names or []:
        if name.lower() not in map(str.lower, present):
            raise ValueError(f"There is no run of {name!r}.{nearest(name, present)} There are runs of {', '.join(present)}.")
    return [run for run in runs if not names or name_of(run).lower() in map(str.lower, names)]
