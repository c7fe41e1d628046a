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

from sb3_extra.base.algorithm import ExtraAlgorithm, callback_list
from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.checkpoint import folder as files
from sb3_extra.checkpoint import objects
from sb3_extra.checkpoint.callback import ResumeCallback, Resumed
from sb3_extra.checkpoint.env_state import EnvState
from sb3_extra.checkpoint.progress import Progress, family
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.layers import games
from sb3_extra.saving.codec import revived
from sb3_extra.saving.migrations.chain import SavedRun, upgrade
from sb3_extra.saving.pickles import read_pickle
from sb3_extra.saving.policy_files import StoredPolicy
from sb3_extra.saving.statistics import Statistics


def _read(checkpoint: Path, version: int) -> SavedRun:
    run, environment = (dict(read_pickle(checkpoint / name, True)) for name in (files.RUN, files.ENVIRONMENT))
    upgrade(saved := SavedRun(run, environment, objects.load), version)
    return saved


def _restore_env(model: ExtraAlgorithm, statistics: Statistics, state: EnvState, is_rebuilt: bool) -> bool:
    """Returns whether the episodes go on."""
    assert model.env is not None
    if statistics.vec_normalize is not None and model.get_vec_normalize_env() is None:
        raise ValueError("The run was trained with VecNormalize. Make `env` the same way.")
    if not is_rebuilt:
        state.check_is_alike(model.env)
    # A game holds the pool of earlier policies, which a run needs even if its episodes start anew.
    needs_state = model.resumes_mid_episode or bool(games(model.env))
    is_restored = needs_state and (state.is_exact or not is_rebuilt) and state.restore(model.env)
    if is_restored and model.resumes_mid_episode:
        return True
    statistics.put_into(model.env)
    return False


def resume(
    folder: str | os.PathLike,
    env: AnyEnv | None = None,
    callback: MaybeCallback = None,
    device: th.device | str = "auto",
    **kwargs: Any,
) -> Any:
    """Train the steps that were left at the newest checkpoint of a :class:`ResumeCallback`, and return the model.

    A checkpoint holds the run's own program, as pickles, and this runs it again. Resume only runs that you trust.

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
    saved = _read(checkpoint, version := info["format_version"])
    run, env_state, progress = saved.run, EnvState(**saved.environment), Progress(**saved.run["progress"])
    if env is None and callback and progress.shared:
        raise ValueError(
            f"The environment shares {', '.join(progress.shared)}, which a rebuilt one wouldn't. Pass `env=` too."
        )

    is_rebuilt, is_reset = env is None, kwargs.pop("force_reset", False)
    env, options = env_state.rebuild() if is_rebuilt else env, {"max_size": math.inf} | kwargs
    model = run["algorithm"].load(checkpoint / files.MODEL, env, device, force_reset=False, allow_pickle=True, **options)
    model.checkpoint_ids, model.checkpoint_owner = (info["run_id"],), info.get("owner", "")
    is_reset |= not _restore_env(model, revived(run["statistics"]), env_state, is_rebuilt)
    if is_reset:
        model.set_env(model.env, force_reset=True)
    if is_reset or "seed" in kwargs:
        # The run's own seed would replay its first episodes.
        model.env.seed(None if model.seed is None else model.seed + model.num_timesteps)
    if isinstance(model, ExtraOffPolicyAlgorithm):
        model.restore_experience(checkpoint / files.BUFFER, checkpoint / files.DEMONSTRATIONS, "buffer_size" in kwargs)
    elif isinstance(model, OffPolicyAlgorithm):
        model.load_replay_buffer(checkpoint / files.BUFFER, truncate_last_traj=False)
    if info["finished"]:
        warnings.warn(f"The run in {folder} had finished, so its model is returned as it is.", stacklevel=2)
        return model

    for candidate in run["auto_run"].candidates if run["auto_run"] and isinstance(model.policy, StoredPolicy) else ():
        model.policy.upgrade_weights(candidate.policy.weights, version)
    callbacks = callback_list(callback)
    writer = next((member for member in family(CallbackList(callbacks)).values() if isinstance(member, ResumeCallback)), None)
    if writer is None:
        callbacks.append(writer := ResumeCallback(folder, **info["callback"]))
    generators = None if "seed" in kwargs else run["generators"]
    writer.resumed = Resumed(env_state, progress, generators, None if "action_noise" in kwargs else run["action_noise"])
    return model.go_on(run | {"total_steps": info["total_steps"]}, callbacks)
