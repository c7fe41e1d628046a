"""The running statistics by which wrappers normalise what a policy sees and earns. They belong to the policy."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_extra.common.records import record
from sb3_extra.envs.dict_obs import by_key
from sb3_extra.envs.layers import gym_layers, gym_parts, vec_layers

#: The wrappers that change nothing that a policy sees or earns, or that the model puts there itself.
NEUTRAL_WRAPPERS = {
    *("TimeLimit", "PatchedTimeLimit", "PassiveEnvChecker", "OrderEnforcing", "Monitor", "RecordEpisodeStatistics"),
    *("RecordVideo", "RecordLastMask", "FlatObservations", "VecMonitor", "VecCheckNan", "VecVideoRecorder"),
    *("VecTransposeImage", "VecPictures", "VecTranslated", "VecNormalize"),
}
_VEC_ARGUMENTS = ("training", "gamma", "epsilon", "norm_obs", "norm_obs_keys", "clip_obs", "norm_reward", "clip_reward")
_VEC_NORMALIZE = ("obs_rms", "ret_rms", "observation_space", "action_space", *_VEC_ARGUMENTS)
#: The attributes in which Gymnasium's ``NormalizeObservation`` and ``NormalizeReward`` keep their statistics.
_GYM_ATTRIBUTES = ("obs_rms", "return_rms")
_MOMENTS = ("mean", "var", "count")


def _moments(running: Any) -> dict[str, Any]:
    return copy.deepcopy({name: vars(running)[name] for name in _MOMENTS})


def _gym_statistics(env: VecEnv, attribute: str) -> list[list[Any]]:
    """For each environment, those of its wrappers that have the attribute. Of other processes these are copies."""
    if isinstance(base := env.unwrapped, SubprocVecEnv):
        return [[running] for running in base.get_attr(attribute)] if base.has_attr(attribute) else []
    found = [[vars(layer)[attribute] for layer in gym_layers(part) if attribute in vars(layer)] for part in gym_parts(env)]
    return [each for each in found if each and all(set(_MOMENTS) <= set(dir(running)) for running in each)]


def _changing_observations(layers: Iterable[Any]) -> list[str]:
    """A Gymnasium wrapper that leaves ``reset`` alone can't change observations."""
    stock = (gym.Wrapper.reset, gym.vector.VectorWrapper.reset)
    kinds: list[Any] = [type(layer) for layer in layers]
    return [kind.__name__ for kind in kinds if kind.__name__ not in NEUTRAL_WRAPPERS and kind.reset not in stock]


@record
@dataclass
class Statistics:
    """A copy of an environment's statistics at one moment.

    :param vec_normalize: The settings and the statistics of its ``VecNormalize``.
    :param gym: By attribute, the mean, variance and count for each environment and each of Gymnasium's normalising wrappers.
        None if the file doesn't tell.
    :param after_vec_normalize: The wrappers that change observations once ``VecNormalize`` has scaled them.
    :param after_gym: The same for ``NormalizeObservation``.
    :param gym_epsilon: What ``NormalizeObservation`` adds to the variance.
    """

    vec_normalize: dict[str, Any] | None = None
    gym: dict[str, list[list[dict[str, Any]]]] | None = None
    after_vec_normalize: list[str] = field(default_factory=list)
    after_gym: list[str] = field(default_factory=list)
    gym_epsilon: float = 1e-8

    @classmethod
    def of(cls, env: VecEnv, earlier: "Statistics | None" = None) -> "Statistics":
        """:param earlier: Gives those of other processes while these can't be asked."""
        found, wrappers = cls(), list(vec_layers(env))[:-1]
        if (normalizer := unwrap_vec_normalize(env)) is not None:
            kept = {name: part for name, part in vars(normalizer).items() if name in _VEC_NORMALIZE}
            found.vec_normalize = copy.deepcopy(kept)
            found.after_vec_normalize = _changing_observations(wrappers[: wrappers.index(normalizer)])
        try:
            live = {attribute: _gym_statistics(env, attribute) for attribute in _GYM_ATTRIBUTES}
            found.gym = {name: [list(map(_moments, each)) for each in members] for name, members in live.items() if members}
        except (RuntimeError, EOFError, OSError, TypeError):
            # A3C's workers have the pipes, the processes have ended, or an interrupted step's answer is in the way.
            found.gym = earlier.gym if earlier else None
        if found.gym and "obs_rms" in found.gym:
            # The wrappers in other processes can't be seen, so there the `VecEnv` itself counts as one that comes after.
            for layer in gym_layers(gym_parts(env)[0]) if gym_parts(env) else [env.unwrapped]:
                if "obs_rms" in vars(layer):
                    found.gym_epsilon = vars(layer).get("epsilon", found.gym_epsilon)
                    break
                wrappers.append(layer)
            found.after_gym = _changing_observations(wrappers)
        return found

    def normalizer(self) -> VecNormalize | None:
        """A ``VecNormalize`` around nothing, as if it had been unpickled. ``set_venv`` puts it to use."""
        if self.vec_normalize is None:
            return None
        normalizer = object.__new__(VecNormalize)
        normalizer.__setstate__(copy.deepcopy(self.vec_normalize))
        return normalizer

    def wrap(self, env: VecEnv) -> VecNormalize:
        """The environment in a new ``VecNormalize`` with the same settings, and as yet without the statistics."""
        assert self.vec_normalize is not None
        return VecNormalize(env, **{name: self.vec_normalize.get(name) for name in _VEC_ARGUMENTS})  # type: ignore[arg-type]

    def scaled_observations(self) -> dict[str, Any]:
        """What each kind of wrapper scales, for those that scale observations. Equal results mean equal wrappers."""
        found: dict[str, Any] = {}
        if self.vec_normalize is not None and self.vec_normalize["norm_obs"]:
            found["VecNormalize"] = {key: part.mean.shape for key, part in by_key(self.vec_normalize["obs_rms"]).items()}
        if self.gym and "obs_rms" in self.gym:
            found["NormalizeObservation"] = [moments["mean"].shape for moments in self.gym["obs_rms"][0]]
        return found

    def check_wrappers(self, env: VecEnv, is_trained: bool) -> None:
        """Raise unless the environment scales the observations that these statistics are of, and no others.

        :param is_trained: Otherwise, the environment may bring wrappers that are new to the policy.
        """
        own, given = self.scaled_observations(), Statistics.of(env, self).scaled_observations()
        for wrapper, scaled in own.items():
            if given.get(wrapper) != scaled:
                raise ValueError(
                    f"The policy sees observations that {wrapper} has scaled, and `env` doesn't scale the same ones. Wrap it "
                    f"in a new {wrapper} as in training, which then gets the policy's statistics."
                )
        for wrapper in given.keys() - own.keys():
            if is_trained and (wrapper == "VecNormalize" or self.gym is not None):
                raise ValueError(f"The policy was trained on observations that no {wrapper} had scaled. Take it off `env`.")

    def put_into(self, env: VecEnv) -> None:
        """Overwrite the statistics of the wrappers that the environment has, each by those of its own position."""
        if (saved := self.vec_normalize) is not None and (normalizer := unwrap_vec_normalize(env)) is not None:
            vars(normalizer.ret_rms).update(_moments(saved["ret_rms"]))
            for key, running in by_key(saved.get("obs_rms", {})).items() if "obs_rms" in vars(normalizer) else ():
                vars(by_key(normalizer.obs_rms)[key]).update(_moments(running))
            vars(normalizer).update({name: saved[name] for name in ("clip_obs", "epsilon") if name in saved})
        for attribute, members in (self.gym or {}).items():
            for index, live in enumerate(_gym_statistics(env, attribute)):
                for running, moments in zip(live, members[index % len(members)], strict=False):
                    vars(running).update(copy.deepcopy(moments))
                if isinstance(env.unwrapped, SubprocVecEnv):
                    env.unwrapped.env_method("set_wrapper_attr", attribute, live[0], indices=index)

    @property
    def is_blank(self) -> bool:
        """Whether no wrapper has seen an observation or a reward yet."""
        vec = self.vec_normalize
        counts = [] if vec is None else [part.count for part in (vec["ret_rms"], *by_key(vec.get("obs_rms", {})).values())]
        counts += [moments["count"] for members in (self.gym or {}).values() for member in members for moments in member]
        return max(counts, default=0) < 1
