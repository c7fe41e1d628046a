"""Build the environments and the model that a config describes, in rl-zoo's order."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from rl_zoo3.utils import ALGOS, get_class_by_name, get_wrapper_class
from sb3_contrib.common.vec_env import AsyncEval
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecNormalize

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.common.settings import copy_nested
from sb3_extra.envs import adapter
from sb3_extra.envs.atari import is_atari
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.playing import Player
from sb3_extra.evaluation.state import Plan
from sb3_extra.nets.activations import get_activation
from sb3_extra.training.schedules import LinearDecay
from sb3_extra.zoo.config.environments import choose_policy, whole_factory
from sb3_extra.zoo.config.settings import NOISES, SCHEDULES, ZOO_KEYS, evaluate, schedule_ends, without_unset


def evaluation_seed(seed: int) -> int:
    """rl-zoo would evaluate on the seeds that it trains on."""
    return (seed + 1_000_000) % 2**31


@dataclass
class Experiment:
    """One config on one task and seed. Close it when its environments are no longer needed.

    :param settings: From ``load_settings``.
    :param eval_env_kwargs: Replace the config's ``env_kwargs`` in evaluations.
    :param normalizer: A saved ``VecNormalize``, from whose statistics and options the environments' own start.
    """

    algo: str
    env_id: str
    settings: dict[str, Any]
    seed: int = 0
    device: str = "auto"
    vec_env: str = "dummy"
    eval_env_kwargs: dict[str, Any] | None = None
    normalizer: VecNormalize | None = None
    _opened: list[VecEnv] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.settings = without_unset(self.settings)
        self.cls: Any = ALGOS[self.algo]
        self.is_ours, self.spec = issubclass(self.cls, ExtraAlgorithm), gym.spec(self.env_id)
        self.n_envs: int = self.settings.get("n_envs", 1)
        #: Whether evaluations take the likeliest action, by rl-zoo's rule.
        self.deterministic = not (is_atari(self.env_id) or "minigrid" in str(self.spec.entry_point))

    def training_env(self) -> VecEnv:
        """ARS makes its further environments itself."""
        return self._make_env(1 if self.algo == "ars" else self.n_envs, self.settings.get("env_kwargs", {}), self.seed)

    def evaluation_env(self, n_envs: int = 1, monitor_folder: str | None = None) -> VecEnv:
        """Its rewards are not normalised, and its statistics stand still."""
        kwargs = self.eval_env_kwargs or self.settings.get("env_kwargs", {})
        return self._make_env(n_envs, kwargs, evaluation_seed(self.seed), monitor_folder, training=False, norm_reward=False)

    def _make_env(
        self, n_envs: int, kwargs: dict[str, Any], seed: int, monitor_folder: str | None = None, **normalization: bool
    ) -> VecEnv:
        settings = self.settings
        if factory := whole_factory(self.env_id):
            env = adapter.vectorize(factory(**kwargs))
        else:
            files = [monitor_folder and str(Path(monitor_folder, str(index))) for index in range(n_envs)]
            members = [self._member_factory(kwargs, seed + index, file) for index, file in enumerate(files)]
            env = SubprocVecEnv(members) if self.vec_env == "subproc" else DummyVecEnv(members)
        self._opened.append(env)
        env.seed(seed)
        wrap_vector: Any = get_wrapper_class(settings, "vec_env_wrapper")
        env = self._normalized(wrap_vector(env) if wrap_vector else env, normalization)
        return VecFrameStack(env, settings["frame_stack"]) if "frame_stack" in settings else env

    def _member_factory(self, kwargs: dict[str, Any], seed: int, monitor_file: str | None) -> Callable[[], gym.Env]:
        """The function holds the spec and not the id, which a spawned process may not know."""
        spec, settings = self.spec, self.settings
        monitor: Any = partial(
            Monitor, filename=monitor_file, **evaluate("monitor_kwargs", settings.get("monitor_kwargs", {}))
        )
        preprocesses = self.is_ours and is_atari(self.env_id) and not settings.keys() & {"env_wrapper", "frame_stack"}
        wrap, image_size = get_wrapper_class(settings), settings.get("image_size")

        def make() -> gym.Env:
            env = adapter.make_env(spec.id, image_size, monitor, **kwargs) if preprocesses else monitor(spec.make(**kwargs))
            env.action_space.seed(seed)
            env = wrap(env) if wrap else env
            adapter.warn_of_text(env.observation_space)
            return adapter.flat_observations(env)

        return make

    def _normalized(self, env: VecEnv, changes: dict[str, bool]) -> VecEnv:
        own = evaluate("normalize", self.settings.get("normalize"))
        options = {"gamma": self.settings["gamma"]} if self.settings.get("gamma") is not None else {}
        options |= (own if isinstance(own, dict) else {}) | changes
        if self.normalizer is None:
            return env if own in (None, False) else VecNormalize(env, **options)
        state = {name: value for name, value in vars(self.normalizer).items() if name != "venv"}
        (normalizer := object.__new__(VecNormalize)).__setstate__(copy.deepcopy(state) | options)
        normalizer.set_venv(env)
        return normalizer

    def model_arguments(self, env: VecEnv) -> dict[str, Any]:
        """The config as the constructor takes it."""
        if not self.is_ours and env.unwrapped.has_attr("obs_rms"):
            raise ValueError(f"{self.cls.__name__} would be saved without NormalizeObservation's statistics. Use `normalize`.")
        arguments = {key: evaluate(key, value) for key, value in copy_nested(self.settings).items() if key not in ZOO_KEYS}
        for key in SCHEDULES:
            if ends := schedule_ends(arguments.get(key)):
                arguments[key] = LinearDecay(ends[0], ends[1]) if ends[1:] else LinearSchedule(ends[0], 0.0, 1.0)
        if isinstance(policy := arguments.get("policy"), str) and "." in policy:
            arguments["policy"] = get_class_by_name(policy)
        if "activation_fn" in (policy_kwargs := arguments.get("policy_kwargs") or {}):
            policy_kwargs["activation_fn"] = get_activation(policy_kwargs["activation_fn"])
        if kind := self.settings.get("noise_type"):
            if not isinstance(env.action_space, gym.spaces.Box):
                raise ValueError(f"`noise_type` needs Box actions, not {env.action_space}.")
            zeros = np.zeros(env.action_space.shape)
            arguments["action_noise"] = NOISES[kind](zeros, zeros + self.settings["noise_std"])
        return arguments | {"seed": self.seed, "device": self.device}

    def new_model(self, **options: Any) -> BaseAlgorithm:
        env = self.training_env()
        self.settings.setdefault("policy", choose_policy(self.cls, env.observation_space))
        return self.cls(env=env, **self.model_arguments(env), **options)

    def evaluator(self, plan: Plan, n_envs: int | None, **options: Any) -> Evaluator:
        """By default it plays in several environments if training does, since they share the cost of ``predict``."""
        n_envs = n_envs or min(self.n_envs, plan.episodes or 1)
        return Evaluator(plan, self.evaluation_env(n_envs), deterministic=self.deterministic, **options)

    def player(self, model: BaseAlgorithm) -> Player:
        env = self.evaluation_env()
        return Player(model, model.wrap_env(env) if isinstance(model, ExtraAlgorithm) else env)

    def check_timed(self) -> None:
        """Refuse a run of so many minutes if its schedules can only follow a number of steps."""
        schedules = [key for key in SCHEDULES if schedule_ends(self.settings.get(key))]
        if self.algo in ("ars", "dqn", "qrdqn"):
            raise ValueError(f"{self.algo} can only train for a number of steps. Give -n in place of --minutes.")
        if schedules and not self.is_ours:
            raise ValueError(f"{self.algo}'s `{schedules[0]}` can't follow the clock. Give -n, or a constant with -params.")

    def learn(self, model: BaseAlgorithm, steps: int, callbacks: list[BaseCallback], **arguments: Any) -> None:
        if self.algo == "ars" and self.n_envs > 1:
            make_env = dataclasses.replace(self, _opened=[]).training_env
            arguments["async_eval"] = AsyncEval([make_env] * self.n_envs, model.policy)
        model.learn(steps, callbacks, **arguments)

    def close(self) -> None:
        """Close every environment that was made."""
        while self._opened:
            with contextlib.suppress(EOFError, OSError):  # A signal may have ended SubprocVecEnv's workers.
                self._opened.pop().close()
