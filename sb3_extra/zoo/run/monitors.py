"""Read a run's ``monitor.csv`` files."""

from pathlib import Path

import pandas as pd

from sb3_extra.zoo.run.runs import Run


def _read(path: Path) -> pd.DataFrame:
    try:
        rows = pd.read_csv(path, skiprows=1, index_col=False, dtype=str, na_filter=False)
        rows = rows[["r", "l", "t", "steps"] if "steps" in rows else ["r", "l", "t"]]
        # A run that was killed can leave half a line.
        rows = rows[rows.iloc[:, -1] != ""].astype(float)
        return rows[rows["steps"] == rows["steps"].cummax()] if "steps" in rows else rows
    except (KeyError, ValueError) as error:
        raise ValueError(
            f"{path} can't be read ({str(error).strip()}). A monitor file has a line of its own, then the header r,l,t, "
            "with commas between the columns and points in the numbers."
        ) from None


def _with_steps(episodes: pd.DataFrame, run: Run) -> pd.DataFrame:
    """SB3's ``Monitor`` notes only lengths, and beneath a wrapper that repeats actions those count frames."""
    steps = episodes["l"].cumsum()
    if run.settings().get("env_wrapper"):
        if not run.final_model.is_file():
            raise ValueError("its wrappers may skip frames, so its steps can't be counted before it has a final model.")
        frames_per_step = steps.iloc[-1] / run.progress()[0]
        steps /= max(frames_per_step, round(frames_per_step), 1)
    return episodes.assign(steps=steps)


def read_episodes(run: Run) -> pd.DataFrame:
    """A run's training episodes in order: their returns ``r``, and the ``steps`` and seconds ``t`` at their ends.

    ``train`` begins a file at each resume. The episodes between the checkpoint and a kill are left out, since the resumed
    run took their steps again.
    """
    paths = sorted(run.folder.glob("*monitor.csv"), key=lambda path: (len(path.name), path.name))
    if not (logs := [log for log in map(_read, paths) if len(log)]):
        raise ValueError("it has no episodes yet.")
    stretches = [log for log in logs if "steps" in log]
    if side_by_side := [log for log in logs if "steps" not in log]:
        stretches.insert(0, _with_steps(pd.concat(side_by_side, ignore_index=True).sort_values("t"), run))
    episodes = stretches[0]
    for stretch in stretches[1:]:
        earlier = episodes[episodes["steps"] < stretch["steps"].iloc[0]]
        episodes = pd.concat([earlier, stretch.assign(t=stretch["t"] + max(earlier["t"], default=0))], ignore_index=True)
    return episodes
