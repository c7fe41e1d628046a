"""Find and read the folders that ``train`` and rl-zoo write: ``LOG_FOLDER/ALGO/ENV_1/``."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_extra.common.checks import nearest
from sb3_extra.zoo.config.yaml_io import Unread, read_yaml

BEST_STATISTICS = "best_vecnormalize.pkl"
CHECKPOINTS = "checkpoints"
#: A line for each resume: the last time in the monitors' logs, and the step that the run went back to.
RESUMES = "resumes.csv"


@dataclass(frozen=True)
class Run:
    """
    :param params: The subfolder that is named after the environment and holds the config.
    :param args: The command line's arguments.
    """

    folder: Path
    params: Path
    args: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Run":
        found = sorted(folder.glob("*/args.yml"))
        if not found:
            raise ValueError(f"{folder} is not a run's folder. `train` makes folders such as logs/sdac/Pendulum-v1_1.")
        return cls(folder, found[0].parent, read_yaml(found[0], skip_objects=True) or {})

    @classmethod
    def around(cls, model: Path, algo: str | None, env_id: str | None) -> "Run":
        """The run that a zip lies in, or for one that was saved some other way, a stand-in with no config."""
        if any(model.parent.glob("*/args.yml")):
            return cls.at(model.parent)
        if env_id is None:
            raise ValueError(f"{model} is not in a run's folder, so name its environment with --env.")
        return cls(model.parent, model, {"algo": algo or "", "env": env_id})

    @property
    def algo(self) -> str:
        return self.args.get("algo", self.folder.resolve().parent.name)

    @property
    def env_id(self) -> str:
        return str(self.args.get("env") or self.params.name)

    @property
    def number(self) -> int:
        match = re.match(rf"{re.escape(self.params.name)}_(\d+)", self.folder.name)
        return int(match[1]) if match else 0

    def settings(self) -> dict[str, Any]:
        """The config that it ran with, apart from Python objects, which the saved model holds."""
        settings = read_yaml(self.params / "config.yml", skip_objects=True) if self.params.is_dir() else {}
        settings = {key: value for key, value in settings.items() if not isinstance(value, Unread)}
        return settings | ({"env_kwargs": self.args["env_kwargs"]} if self.args.get("env_kwargs") else {})

    @property
    def final_model(self) -> Path:
        return self.folder / f"{self.params.name}.zip"

    @property
    def best_model(self) -> Path:
        return self.folder / "best_model.zip"

    def snapshots(self) -> dict[int, Path]:
        """The models that ``--save-freq`` wrote, by step."""
        return {int(path.name.split("_")[-2]): path for path in self.folder.glob("rl_model_[0-9]*_steps.zip")}

    def statistics(self, model: Path) -> Path:
        """The ``VecNormalize`` that goes with one of its models. rl-zoo keeps only the latest."""
        own = self.folder / model.name.replace("rl_model_", "rl_model_vecnormalize_").replace(".zip", ".pkl")
        own = self.params / BEST_STATISTICS if model.name == self.best_model.name else own
        return own if own.is_file() else self.params / "vecnormalize.pkl"


def find_runs(folders: list[Path], algos: list[str] | None = None, env_ids: list[str] | None = None) -> list[Run]:
    """The runs in log folders, algorithms' folders or runs' own, oldest first. At least one."""
    files: dict[Path, Path] = {}
    for folder in folders:
        found = [path for depth in range(1, 4) for path in folder.glob("*/" * depth + "args.yml")]
        if not found:
            problem = "are no runs in" if folder.is_dir() else "is no folder"
            raise ValueError(f"There {problem} {folder}. Train first, or name the log folder with -f.")
        files |= {path.resolve(): path for path in found}
    runs = [Run.at(path.parents[1]) for path in sorted(files.values(), key=lambda path: (path.stat().st_mtime, path))]
    for names, attribute in ((algos, "algo"), (env_ids, "env_id")):
        present = sorted({getattr(run, attribute) for run in runs})
        for name in names or []:
            if name.lower() not in map(str.lower, present):
                raise ValueError(
                    f"There is no run of {name!r}.{nearest(name, present)} There are runs of {', '.join(present)}."
                )
        runs = [run for run in runs if not names or getattr(run, attribute).lower() in map(str.lower, names)]
    return runs
