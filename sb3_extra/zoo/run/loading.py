"""Load a model of any of rl-zoo's algorithms from a run's files. Without trust, none of their code is run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_zoo3.utils import ALGOS, get_class_by_name
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm
from sb3_extra.saving.load import load, safe_objects
from sb3_extra.saving.pickles import read_pickle
from sb3_extra.saving.read import read_environment
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.runs import Run


def saved_normalizer(run: Run | None, path: Path, allow_pickle: bool) -> VecNormalize | None:
    """The ``VecNormalize`` that a model had when it was saved, if it had one."""
    normalizer = read_environment(path).normalizer()
    if normalizer is not None or run is None or run.settings().get("normalize") in (None, False):
        return normalizer
    if not (statistics := run.statistics(path)).is_file():
        raise ValueError(f"The run normalised its observations, and their statistics ({statistics}) are missing.")
    return read_pickle(statistics, allow_pickle)


def _load(cls: Any, path: Path, env: VecEnv | None, allow_pickle: bool, **changes: Any) -> BaseAlgorithm:
    """:param cls: Any of rl-zoo's algorithms, or None for whichever of ours the zip holds."""
    if cls is None or issubclass(cls, ExtraAlgorithm):
        return (cls.load if cls else load)(path, env, allow_pickle=allow_pickle, **changes)
    return cls.load(path, env, custom_objects=None if allow_pickle else safe_objects(cls, path, changes), **changes)


def load_to_play(cls: Any, path: Path, env: VecEnv | None, device: str, allow_pickle: bool) -> BaseAlgorithm:
    # SB3's own would allocate their whole replay buffer.
    is_eager = cls is not None and issubclass(cls, OffPolicyAlgorithm) and not issubclass(cls, ExtraAlgorithm)
    changes = {"buffer_size": 1} if is_eager else {}
    return _load(cls, path, env, allow_pickle, device=device, **changes)


def load_to_train(experiment: Experiment, path: Path, allow_pickle: bool, truncate: bool, **options: Any) -> BaseAlgorithm:
    """A model for a new run, with the config's settings, its own statistics, and any replay buffer that lies beside it.

    :param truncate: Whether the buffer's unfinished episodes are ended.
    """
    experiment.normalizer = saved_normalizer(Run.around(path), path, allow_pickle)
    if experiment.normalizer is not None:
        experiment.settings["normalize"] = experiment.settings.get("normalize") or True
    elif experiment.settings.get("normalize"):
        raise ValueError(f"{path} was trained without VecNormalize, which the config adds. Pass -params normalize:False.")
    arguments = experiment.model_arguments(env := experiment.training_env())
    policy, policy_kwargs = arguments.pop("policy", None), arguments.pop("policy_kwargs", None) or {}
    model = _load(experiment.cls, path, env, allow_pickle, **arguments, **options)
    lost = [f"`policy_kwargs.{key}`" for key, value in policy_kwargs.items() if model.policy_kwargs.get(key) != value]
    if model.policy_aliases.get(policy, policy) not in (None, model.policy_class):
        lost.append("`policy`")
    if lost:
        raise ValueError(f"{path} keeps its own network, so {' and '.join(lost)} can't apply. Leave that out.")
    if (file := path.with_name("replay_buffer.pkl")).is_file() and isinstance(model, OffPolicyAlgorithm):
        print("Loading replay buffer")
        _load_buffer(model, file, allow_pickle, truncate)
    return model


def _load_buffer(model: OffPolicyAlgorithm, path: Path, allow_pickle: bool, truncate: bool) -> None:
    """SB3's own ``load_replay_buffer`` would run the file's code."""
    if isinstance(model, ExtraOffPolicyAlgorithm):
        return model.load_replay_buffer(path, truncate, allow_pickle=allow_pickle)
    model.replay_buffer = buffer = read_pickle(path, allow_pickle)
    buffer.device = model.device
    if isinstance(buffer, HerReplayBuffer) and model.env is not None:
        buffer.set_env(model.env)
        if truncate:
            buffer.truncate_last_trajectory()


def load_baseline(source: str | None, allow_pickle: bool) -> BaseAlgorithm | Callable[[Any], Any] | None:
    """From a model's zip, or from the import path of a function of the observation."""
    if source is None:
        return None
    if source.endswith(".zip"):
        run = Run.around(path := Path(source))
        cls = run and ALGOS[find_algorithm(run.algo)]
        if run and saved_normalizer(run, path, allow_pickle) and not issubclass(cls, ExtraAlgorithm):  # type: ignore[arg-type]
            raise ValueError(f"{source} can't be a baseline, since its zip lacks the statistics of its VecNormalize.")
        return load_to_play(cls, path, None, "cpu", allow_pickle)
    try:
        return get_class_by_name(source.replace(":", "."))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"--baseline takes a model's .zip or a path like my_module.rule. {source} fails: {error}.") from None
