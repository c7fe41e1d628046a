"""Rebuild the environment that a model was trained in. Without trust, nothing that the files name is run."""

import contextlib
import importlib
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
from rl_zoo3.utils import ALGOS
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnvWrapper

from sb3_extra.evaluation.playing import Player
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.read import read_environment
from sb3_extra.zoo.config.configs import check_secrets
from sb3_extra.zoo.config.environments import find_env, import_packages
from sb3_extra.zoo.config.settings import wrappers_in
from sb3_extra.zoo.config.yaml_io import holds_objects
from sb3_extra.zoo.registry import find_algorithm
from sb3_extra.zoo.run.experiment import Experiment
from sb3_extra.zoo.run.loading import load_to_play, saved_normalizer
from sb3_extra.zoo.run.runs import Run, plain_attributes

_STANDARD_WRAPPERS = re.compile(
    r"(gymnasium\.wrappers|stable_baselines3\.common|sb3_contrib\.common|rl_zoo3\.wrappers|minigrid\.wrappers)[\w.]*|sb3_extra"
)
_WRITES_FILES = {"filename", "video_folder"}


def lone_run(path: Path, algo: str | None, env_id: str | None) -> Run:
    """A stand-in for the run of a zip that lies in none, from what the zip has recorded."""
    saved = read_environment(path)
    if env_id is None and saved.id is None:
        raise ValueError(
            f"{path} is not a run's model and records no environment's id, so name that with --env. "
            "A zip of another library's algorithm needs --algo too."
        )
    is_own = env_id in (None, saved.id)
    if is_own and saved.left_out:
        raise ValueError(
            f"{path} was trained with {', '.join(saved.left_out)}, which a zip doesn't hold, and without that the task is "
            "another. Register the whole environment under an id of its own, and pass --env my_module:MyEnv-v0."
        )
    args = {"algo": algo or "", "env": env_id or saved.id, "env_kwargs": saved.kwargs if is_own else {}}
    return Run(path.parent, path, args)


def _is_known_wrapper(path: Any, arguments: Any) -> bool:
    """Whether it is a standard wrapper, or one of a module that the user has imported, and takes only plain values."""
    module, _, name = str(path).rpartition(".")
    if _STANDARD_WRAPPERS.fullmatch(module):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    cls = getattr(sys.modules.get(module), name, None)
    is_wrapper = isinstance(cls, type) and issubclass(cls, gym.Wrapper | VecEnvWrapper)
    return is_wrapper and not holds_objects(arguments) and not _WRITES_FILES & {*(arguments or ())}


def _refuse_code(run: Run, settings: dict[str, Any], packages: list[str]) -> None:
    if not sys.modules.keys() >= {*packages}:
        import_packages(["rl_zoo3.import_envs"])
    wrappers = [*wrappers_in(settings, "env_wrapper"), *wrappers_in(settings, "vec_env_wrapper")]
    names = [f"the module {package!r}" for package in packages if package not in sys.modules]
    names += [f"the wrapper {path!r}" for path, arguments in wrappers if not _is_known_wrapper(path, arguments)]
    if holds_objects(settings["env_kwargs"]) or SavedEnvironment(None, settings["env_kwargs"]).named_module():
        names.append("code in its `env_kwargs`")
    if names:
        raise ValueError(
            f"{run.folder} needs {' and '.join(names)}, and no code is run on a file's word. Import your own modules with "
            "--gym-packages, or pass --allow-pickle if you trust the folder."
        )


def load_player(
    run: Run,
    path: Path,
    n_envs: int,
    env_kwargs: dict[str, Any],
    seed: int,
    device: str,
    reward_log: str | None = None,
    allow_pickle: bool = False,
) -> Player:
    """A model in its environment. Its actions are deterministic by rl-zoo's rule: except on Atari and MiniGrid."""
    run = run.trusted() if allow_pickle else run
    saved = run.settings()
    settings: dict[str, Any] = {key: saved.get(key) for key in ("env_wrapper", "vec_env_wrapper", "frame_stack")}
    settings["env_kwargs"] = {**(run.args.get("eval_env_kwargs") or saved.get("env_kwargs") or {}), **env_kwargs}
    settings["image_size"] = plain_attributes(path).get("image_size")
    check_secrets(settings)
    *module, env_id = run.env_id.split(":")
    packages = [*(run.args.get("gym_packages") or ()), *module]
    if allow_pickle:
        import_packages(packages)
    else:  # What was typed is the user's own word.
        _refuse_code(run, settings | {"env_kwargs": settings["env_kwargs"] | dict.fromkeys(env_kwargs)}, packages)
    # A zip that names no algorithm is one of ours, and any of those has its environment built alike.
    algo, normalizer = find_algorithm(run.algo or "sdac"), saved_normalizer(run, path, allow_pickle)
    experiment = Experiment(algo, find_env(env_id, allow_pickle), settings, seed, normalizer=normalizer)
    env = experiment.evaluation_env(n_envs, reward_log)
    model = load_to_play(ALGOS[algo] if run.algo else None, path, env, device, allow_pickle)
    set_random_seed(seed)
    return Player(model, model.env or env, deterministic=experiment.deterministic)
