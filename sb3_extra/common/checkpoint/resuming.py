"""Go on with a run from its newest checkpoint."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.callbacks import CallbackList
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_extra.common.base.algorithm import callback_list
from sb3_extra.common.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.common.checkpoint import folder as files
from sb3_extra.common.checkpoint.callback import ResumeCallback
from sb3_extra.common.checkpoint.env_state import EnvState
from sb3_extra.common.checkpoint.progress import family
from sb3_extra.common.checkpoint.run_state import RunState
from sb3_extra.common.envs.door import AnyEnv
from sb3_extra.common.saving.pickles import read_pickle


def _restore_experience(model: Any, checkpoint: Path, has_new_size: bool) -> None:
    if not (path := checkpoint / files.BUFFER).exists():
        warnings.warn(f"{path} is missing, so the replay buffer starts empty.", stacklevel=3)
    elif has_new_size and isinstance(model, ExtraOffPolicyAlgorithm):
        model._replay.adopt(model._replay.read(path), model._buffer_fingerprint, may_drop=True)
    else:
        model.load_replay_buffer(path, truncate_last_traj=False)
    if (path := checkpoint / files.DEMONSTRATIONS).exists():
        model._replay.keep_demonstrations(read_pickle(path, True))


def resume(
    folder: str | os.PathLike,
    env: AnyEnv | None = None,
    callback: MaybeCallback = None,
    device: th.device | str = "auto",
    **kwargs: Any,
) -> Any:
    """Train the steps that were left at the newest checkpoint of a :class:`ResumeCallback`, and return the model.

    A checkpoint holds pickles, so resume only runs that you trust.

    :param env: Made as it was for the run. The saved state is put into it. Without it, the environment is rebuilt from
        the checkpoint where that can be done, and its monitors write no files.
    :param callback: The run's other callbacks, which get back what they had gathered. Checkpoints go on as
        before, unless a ``ResumeCallback`` is among them.
    :param kwargs: Settings to change, as for ``load``.
    """
    if not kwargs.pop("allow_pickle", True):
        raise ValueError(
            "A checkpoint holds pickles, so `resume` can't do with `allow_pickle=False`. `load` opens its model.zip."
        )
    checkpoint = files.newest_whole(Path(folder))
    info = files.read_info(checkpoint)
    assert info is not None
    run: RunState = read_pickle(checkpoint / files.RUN, True, info["format_version"])
    env_state: EnvState = read_pickle(checkpoint / files.ENVIRONMENT, True, info["format_version"])
    is_rebuilt, is_reset = env is None, kwargs.pop("force_reset", False)
    env = env_state.rebuild() if env is None else env
    kwargs.setdefault("max_size", math.inf)
    model: Any = run.algorithm.load(checkpoint / files.MODEL, env, device, force_reset=False, allow_pickle=True, **kwargs)
    model.checkpoint_ids += (info["run_id"],)

    normalizer = model.get_vec_normalize_env()
    if (normalizer is None) != (run.normalizer is None):
        raise ValueError(
            f"The run was trained {'with' if normalizer is None else 'without'} VecNormalize. Make `env` the same way."
        )
    goes_on = (
        getattr(model, "_resumes_mid_episode", model.resumes_mid_episode)
        and (env_state.is_exact or not is_rebuilt)
        and env_state.restore(model.env)
    )
    if run.normalizer is not None and not goes_on:
        vars(normalizer).update(run.normalizer)
    if is_reset or not goes_on:
        model._last_obs = None
    if model._last_obs is None or "seed" in kwargs:
        # The run's own seed would replay its first episodes.
        model.env.seed(None if model.seed is None else model.seed + model.num_timesteps)
    if is_rebuilt and run.progress.shared:
        warnings.warn(
            f"{', '.join(run.progress.shared)} was shared with the environment, which now has a copy. Pass `env=` too.",
            stacklevel=2,
        )
    if isinstance(model, OffPolicyAlgorithm):
        _restore_experience(model, checkpoint, "buffer_size" in kwargs)
    if "seed" in kwargs:
        run.generators = {}
    if "action_noise" in kwargs:
        run.action_noise = None
    if info["finished"]:
        warnings.warn(f"The run in {folder} had finished, so its model is returned as it is.", stacklevel=2)
        return model

    callbacks = callback_list(callback)
    writer = next((member for member in family(CallbackList(callbacks)).values() if isinstance(member, ResumeCallback)), None)
    if writer is None:
        callbacks.append(writer := ResumeCallback(folder, **info["callback"]))
    writer._resumed = run
    steps_left = model._total_timesteps - model.num_timesteps
    return model._run(run.auto_run, callbacks, steps_left, False, run.learn_arguments)
