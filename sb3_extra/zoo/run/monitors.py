"""Read a run's ``monitor.csv`` files, and carry them on when it resumes."""

import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

from sb3_extra.zoo.run.runs import RESUMES


def _read(path: Path) -> pd.DataFrame:
    try:
        rows = pd.read_csv(path, skiprows=1, index_col=False, usecols=list("rlt"), dtype=str, na_filter=False)
        # A run that was killed can leave half a line.
        return rows[rows["t"] != ""].astype(float)
    except ValueError as error:
        raise ValueError(
            f"{path} can't be read ({str(error).strip()}). A monitor file has a line of its own, then the header r,l,t, "
            "with commas between the columns and points in the numbers."
        ) from None


def _logged(folder: Path) -> pd.DataFrame:
    logs = [_read(path) for path in sorted(folder.glob("*monitor.csv"))]
    return pd.concat(logs or [pd.DataFrame(columns=list("rlt"), dtype=float)], ignore_index=True).sort_values("t")


def read_episodes(folder: Path) -> pd.DataFrame:
    """The training episodes of all a run's environments, in order, with the ``steps`` and ``seconds`` at their ends.

    Those between a checkpoint and a kill are left out, since the resumed run took their steps again.
    A file that can't be read gives a ``ValueError`` that names it.
    """
    episodes = _logged(folder)
    for seconds, steps in np.loadtxt(folder / RESUMES, delimiter=",", ndmin=2) if (folder / RESUMES).is_file() else []:
        episodes = episodes[(episodes["t"] > seconds) | (episodes["l"].cumsum() <= steps)]
    return episodes.assign(steps=episodes["l"].cumsum(), seconds=episodes["t"])


class ContinueMonitors(BaseCallback):
    """For a resumed run whose monitors append: their clocks go on from the last line, without the time that it lay idle."""

    _keeps_no_progress = True

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def _on_training_start(self) -> None:
        try:
            seconds = float(max(_logged(self.folder)["t"], default=0))
        except ValueError as error:
            warnings.warn(f"{error} The run goes on, and adds to it.", stacklevel=2)
            return
        self.training_env.env_method("set_wrapper_attr", "t_start", time.time() - seconds)
        with open(self.folder / RESUMES, "a") as file:
            file.write(f"{seconds},{self.model.num_timesteps}\n")
        for path in self.folder.glob("*monitor.csv"):
            if not path.read_bytes().endswith(b"\n"):
                with open(path, "a") as file:
                    file.write("\n")

    def _on_step(self) -> bool:
        return True
