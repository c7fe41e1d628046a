"""Go on with a run from its newest checkpoint."""

import os
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback

from sb3_extra.common.base.algorithm import callback_list
from sb3_extra.common.checkpoint import folder as files
from sb3_extra.common.checkpoint.callback import ResumeCallback
from sb3_extra.common.checkpoint.env_state import EnvState
from sb3_extra.common.checkpoint.run_state import RunState


def resume(
    folder: str | os.PathLike,
    env: GymEnv | str | None = None,
    callback: MaybeCallback = None,
    device: th.device | str = "auto",
    **kwargs: Any,
) -> Any:
    """Train the steps that were left at the newest checkpoint of a :class:`ResumeCallback`, and return the model.

    A checkpoint holds pickles, so resume only runs that you trust.

    :param env: Made as it was for the run. The saved state is put into it. Without it, the environment is rebuilt from
        the checkpoint where that can be done, and its monitors write no files.
    :param callback: The run's other callbacks, which get back their counters and best scores. Checkpoints go on as
        before, unless a ``ResumeCallback`` is among them.
    :param kwargs: Settings to change, as for ``load``.
    """
    folder = Path(folder)
    found = files.checkpoints(folder)
    if not found:
        raise FileNotFoundError(f"{folder} holds no checkpoint. Give the folder that the run's ResumeCallback was given.")
    checkpoint, info = found[-1], files.read_info(found[-1])
    run: RunState = pickle.loads((checkpoint / files.RUN).read_bytes())
    env_state: EnvState = pickle.loads((checkpoint / files.ENVIRONMENT).read_bytes())
    env = env_state.rebuild() if env is None else env
    model: Any = run.algorithm.load(checkpoint / files.MODEL, env, device, force_reset=False, max_size=float("inf"), **kwargs)

    normalizer = model.get_vec_normalize_env()
    if (normalizer is None) != (run.normalizer is None):
        raise ValueError(
            f"The run was trained {'with' if normalizer is None else 'without'} VecNormalize. Make `env` the same way."
        )
    if run.normalizer is not None:
        vars(normalizer).update(run.normalizer)
    if not (model._resumes_mid_episode and env_state.restore(model.env)):
        model._last_obs = None
        # The run's own seed would replay its first episodes.
        model.env.seed(None if model.seed is None else model.seed + model.num_timesteps)
    if (checkpoint / files.BUFFER).exists():
        model.load_replay_buffer(checkpoint / files.BUFFER, truncate_last_traj=False)
    if info["finished"]:
        warnings.warn(f"The run in {folder} had finished, so its model is returned as it is.", stacklevel=2)
        return model

    callbacks = callback_list(callback)
    writer = next((member for member in callbacks if isinstance(member, ResumeCallback)), None)
    if writer is None:
        callbacks.append(writer := ResumeCallback(folder, **info["callback"]))
    writer._resumed = run
    steps_left = model._total_timesteps - model.num_timesteps
    return model._run(run.auto_run, callbacks, steps_left, False, run.learn_arguments)
