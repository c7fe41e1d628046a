"""Look inside a ``VecEnv`` and its wrappers."""

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from sb3_extra.envs.agents import agent_layers
from sb3_extra.envs.dict_obs import by_key
from sb3_extra.envs.games import Benchmark, Game, Seat
from sb3_extra.envs.teams import Team
from sb3_extra.envs.translated import VecTranslated
from sb3_extra.envs.vector import GymVecEnv

Layer = TypeVar("Layer")

#: The wrappers whose state for each environment a reset renews, so that they fit any number of environments.
DIVISIBLE = (
    VecTranslated,
    vec_env.VecNormalize,
    vec_env.VecFrameStack,
    vec_env.VecTransposeImage,
    vec_env.VecMonitor,
    vec_env.VecCheckNan,
    vec_env.VecExtractDictObs,
)
_RECORDERS = (vec_env.VecMonitor, vec_env.VecVideoRecorder)


def vec_layers(env: VecEnv) -> Iterator[VecEnv]:
    """Each ``VecEnv`` wrapper from the outside in, and then what they wrap."""
    while isinstance(env, VecEnvWrapper):
        yield env
        env = env.venv
    yield env


def find_layer(env: VecEnv, kind: type[Layer]) -> Layer | None:
    """The outermost layer of this kind."""
    return next((layer for layer in vec_layers(env) if isinstance(layer, kind)), None)


def gym_layers(env: Any) -> Iterator[Any]:
    """Each Gymnasium wrapper from the outside in, and then the environment."""
    while isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        yield env
        env = env.env
    yield env


def members(env: VecEnv) -> list[gym.Env]:
    """The environments inside, if they live in this process."""
    base = env.unwrapped
    return base.envs if isinstance(base, DummyVecEnv) else []


def gym_parts(env: VecEnv) -> list[Any]:
    """The members, or a ``VectorEnv`` as one."""
    base = env.unwrapped
    return [base.vector] if isinstance(base, GymVecEnv) else members(env)


def _with_agent_layers(layers: list[Any]) -> list[Any]:
    games = [layer.game for layer in layers if isinstance(layer, Seat | Team)]
    return layers + [layer for game in games for layer in agent_layers(game)]


def cores(env: VecEnv) -> list[Any]:
    """The innermost environments that live in this process, and PettingZoo's layers inside them. A ``VectorEnv`` is one."""
    return _with_agent_layers([[*gym_layers(part)][-1] for part in gym_parts(env)])


def all_layers(env: VecEnv) -> list[Any]:
    """Every wrapper and environment that lives in this process."""
    return _with_agent_layers([*vec_layers(env), *(layer for part in gym_parts(env) for layer in gym_layers(part))])


def games(env: VecEnv) -> list[Game]:
    return [layer for layer in all_layers(env) if isinstance(layer, Game)]


def is_self_play(env: VecEnv | None) -> bool:
    """Whether it is a game whose other players are the model's own present and earlier policies."""
    return env is not None and any(game.is_self_play for game in games(env))


def team_of(env: VecEnv) -> Team | None:
    """If there is one, the rows of ``env`` are the agents of one episode, which one of them reports in ``info["episode"]``."""
    return next((core for core in cores(env) if isinstance(core, Team)), None)


def running_statistics(normalizer: VecNormalize) -> list[RunningMeanStd]:
    """Those of the returns, and of each part of the observation that is normalised."""
    return [normalizer.ret_rms, *by_key(vars(normalizer).get("obs_rms", {})).values()]


def log_writers(env: VecEnv) -> list[ResultsWriter]:
    """The open files of the monitors."""
    return [writer for layer in all_layers(env) if (writer := vars(layer).get("results_writer")) is not None]


def undivided_layers(env: VecEnv, leave_out: tuple[type, ...] = ()) -> list[VecEnv]:
    """The layers that can't be put around a part of the environments, from the outside in."""
    *wrappers, base = vec_layers(env)
    unknown = [layer for layer in wrappers if not isinstance(layer, DIVISIBLE + leave_out)]
    return unknown if isinstance(base, DummyVecEnv | SubprocVecEnv) else [*unknown, base]


def rewrap(env: VecEnv, base: VecEnv, leave_out: tuple[type, ...] = ()) -> VecEnv:
    """Put shallow copies of an environment's wrappers around another base, which must be reset before it is stepped.

    A ``VecNormalize`` shares its statistics with its copy.
    """
    for layer in reversed([*vec_layers(env)][:-1]):
        if not isinstance(layer, leave_out):
            wrapper: Any = object.__new__(type(layer))
            vars(wrapper).update(vars(layer), venv=base, num_envs=base.num_envs)
            if isinstance(wrapper, vec_env.VecFrameStack):
                wrapper.stacked_obs = stack = copy.deepcopy(wrapper.stacked_obs)
                for part in getattr(stack, "sub_stacked_observations", {None: stack}).values():
                    part.stacked_obs = part.stacked_obs[:1].repeat(base.num_envs, axis=0)
            base = wrapper
    return base


def member_view(env: VecEnv, index: int = 0) -> VecEnv:
    """One of the environments itself, to evaluate in, without the wrappers that record it.

    It is all of them if they can't be divided.
    """
    if undivided_layers(env, _RECORDERS):
        return env
    whole = env.unwrapped
    base: VecEnv
    if isinstance(whole, DummyVecEnv):
        member = whole.envs[index]
        base = DummyVecEnv([lambda: Benchmark(member) if is_wrapped(member, Game) else member])
    else:
        base = object.__new__(SubprocVecEnv)
        vars(base).update(remotes=[whole.remotes[index]], waiting=False, closed=True)  # type: ignore[attr-defined]
        VecEnv.__init__(base, 1, whole.observation_space, whole.action_space)
    base.action_space = whole.action_space
    return rewrap(env, base, _RECORDERS)


def is_single(env: VecEnv) -> bool:
    """Whether the user gave one environment, its id or a function that makes it, and not a vectorised one."""
    return getattr(env.unwrapped, "is_single", False)


def source_of(env: VecEnv) -> Any:
    """A function that makes a single environment anew, if it came from an id or a function."""
    return getattr(env.unwrapped, "source", None)
