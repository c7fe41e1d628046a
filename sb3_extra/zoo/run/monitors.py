"""Read a run's ``monitor.csv`` files, and carry them on when it resumes."""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.zoo.run.runs import RESUMES


def _logged(folder: Path) -> pd.DataFrame:
    # A run that was killed can leave half a line, or less than a header.
    paths = [path for path in folder.glob("*monitor.csv") if path.stat().st_size]
    logs = [pd.read_csv(path, skiprows=1, index_col=False, on_bad_lines="skip") for path in paths]
    episodes = pd.concat(logs or [pd.DataFrame(columns=list("rlt"))], ignore_index=True)[list("rlt")]
    return episodes.apply(pd.to_numeric, errors="coerce").dropna().astype(float).sort_values("t")


def read_episodes(folder: Path) -> pd.DataFrame:
    """The training episodes of all a run's environments, in order, with the ``steps`` and ``seconds`` at their ends.

    Those between a checkpoint and a kill are left out, since the resumed run took their steps again.
    """
    episodes = _logged(folder)
    for seconds, steps in np.loadtxt(folder / RESUMES, delimiter=",", ndmin=2) if (folder / RESUMES).is_file() else []:
        episodes = episodes[(episodes["t"] > seconds) | (episodes["l"].cumsum() <= steps)]
    return episodes.assign(steps=episodes["l"].cumsum(), seconds=episodes["t"])


class ContinueMonitors(BaseCallback):
    """For a resumed run whose monitors append: their clocks go on from the last line, without the time that it lay idle."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _on_training_start(self) -> None:
        seconds = float(max(_logged(self.folder)["t"], default=0))
        self.training_env.env_method("set_wrapper_attr", "t_start", time.time() - seconds)
        with open(self.folder / RESUMES, "a") as file:
            file.write(f"{seconds},{self.model.num_timesteps}\n")
        for path in self.folder.glob("*monitor.csv"):
            if not path.read_bytes().endswith(b"\n"):
                with open(path, "a") as file:
                    file.write("\n")

    def _on_step(self) -> bool:
        return True
