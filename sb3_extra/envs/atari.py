"""The standard preprocessing of Atari games (Mnih et al. 2015), with scores that are those of whole, unclipped games."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation, OrderEnforcing, PassiveEnvChecker, TimeLimit
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv, FireResetEnv, NoopResetEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.envs.ids import find_spec
from sb3_extra.envs.images import DEFAULT_SIDE, ImageSize, height_and_width

#: An id, and the arguments that were given with it.
Game = tuple[str, dict[str, Any]]

_FRAME_SKIP, _STACK, _MOST_NOOPS = 4, 4, 30


def is_atari(env_id: str) -> bool:
    spec = find_spec(env_id)
    return spec is not None and "AtariEnv" in str(spec.entry_point)


class Lives(EpisodicLifeEnv):
    """Ends an episode at each lost life. Only the reset that follows one goes on with the game, and any other starts anew."""

    def step(self, action: Any) -> Any:
        outcome = super().step(action)
        self.was_real_done |= not outcome[2]
        return outcome

    def reset(self, **kwargs: Any) -> Any:
        outcome = super().reset(**kwargs)
        self.was_real_done = True
        return outcome


def make_atari(env_id: str, image_size: ImageSize, monitor: Callable[[gym.Env], gym.Env], **kwargs: Any) -> gym.Env:
    """A game in which a step takes four frames, or as many as a ``frameskip`` above 1 says, whatever the id's version.

    The observation is the last four screens, in grey, or else the RAM. The monitor lies beneath the lives and the clipping.
    """
    game = env_id.rpartition(":")[2], {name: value for name, value in kwargs.items() if name != "render_mode"}
    skip, limit = kwargs.pop("frameskip", 1), kwargs.pop("max_episode_steps", None)
    skip = _FRAME_SKIP if skip == 1 else tuple(skip) if isinstance(skip, list) else skip
    is_discrete, is_ram = not kwargs.get("continuous"), kwargs.get("obs_type") == "ram"
    env: Any
    if is_ram:
        env = gym.make(env_id, frameskip=skip, **kwargs)
        env = NoopResetEnv(env, _MOST_NOOPS // _FRAME_SKIP) if is_discrete else env
    else:
        # The emulator draws a random skip itself. The wrapper makes any other, since it pools the last two frames.
        by_game, by_wrapper = (skip, 1) if isinstance(skip, tuple) else (1, skip)
        kwargs.update(frameskip=by_game, obs_type="grayscale")
        env = gym.make(env_id, **kwargs)
        size = env.observation_space.shape if image_size is False else DEFAULT_SIDE if image_size is None else image_size
        env = AtariPreprocessing(env, _MOST_NOOPS * is_discrete, by_wrapper, height_and_width(size)[::-1])
    env = monitor(TimeLimit(env, limit) if limit and limit > 0 else env)
    env.atari_game = game
    if is_discrete:  # SB3's wrappers press buttons by their numbers.
        env = FireResetEnv(Lives(env)) if env.unwrapped.get_action_meanings()[1] == "FIRE" else Lives(env)
    env = ClipRewardEnv(env)
    return env if is_ram else FrameStackObservation(env, _STACK)


def game_of(env: VecEnv) -> Game | None:
    """What :func:`make_atari` was given for these environments, if it made them."""
    return env.get_attr("atari_game", [0])[0] if env.has_attr("atari_game") else None


def raw_game(env: Any) -> Game | None:
    """The id and the arguments of an Atari game that is as ``gymnasium.make`` returned it, or None for anything else."""
    outermost = env
    while isinstance(env, OrderEnforcing | PassiveEnvChecker | TimeLimit | Monitor):
        env = env.env
    if not isinstance(env, gym.Env) or env is not env.unwrapped or env.spec is None or not is_atari(env.spec.id):
        return None
    stock, given = gym.spec(env.spec.id).kwargs, env.spec.kwargs | {"max_episode_steps": outermost.spec.max_episode_steps}
    return env.spec.id, {name: value for name, value in given.items() if value != stock.get(name)}


def warn_of_raw_screens(env: Any) -> None:
    """An environment that the user made is trained on as it is, since she may go on to play in it."""
    if (game := raw_game(env)) is not None and game[1].get("obs_type") != "ram":
        warnings.warn(
            f"This {game[0]} gives single screens, which don't show where anything is moving, so little will be learned. "
            "For the standard preprocessing, pass the id, or use `sb3_extra.make_env` in place of `gymnasium.make`.",
            stacklevel=2,
        )


class ClipAndKeep(gym.vector.VectorRewardWrapper):
    """Clips the rewards as ale-py's vector environment does, and keeps those of the last step as they were."""

    rewards_before_clipping: Any = 0.0

    def rewards(self, rewards: Any) -> Any:
        self.rewards_before_clipping = np.array(rewards)
        return np.clip(rewards, -1, 1)


def with_whole_scores(vector: Any) -> Any:
    """ale-py's vector environment clips rewards out of sight, so a like one takes its place under :class:`ClipAndKeep`."""
    core = vector.unwrapped
    if type(core).__name__ != "AtariVectorEnv":
        return vector
    if core.spec is None:
        raise ValueError("This AtariVectorEnv doesn't tell whether it clips the scores. Make it with `gymnasium.make_vec`.")
    for name in ("episodic_life", "life_loss_info"):
        if core.spec.kwargs.get(name):
            raise ValueError(
                f"With `{name}=True`, ale-py's vector environment reports lives and not games. Leave it out, or pass the "
                "game's id, for which a lost life ends an episode and the scores are those of whole games."
            )
    if not core.spec.kwargs.get("reward_clipping", True):
        return vector
    unclipped = ClipAndKeep(gym.make_vec(core.spec.id, **core.spec.kwargs | {"reward_clipping": False}))
    if vector is core:
        return unclipped
    innermost = vector
    while innermost.env is not core:
        innermost = innermost.env
    innermost.env = unclipped
    return vector
