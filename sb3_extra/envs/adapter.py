"""Take the environment that the user has, and give the algorithms a ``VecEnv`` with SB3's spaces."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_extra.envs.agents import AGENT_KEY, has_agents, with_agent
from sb3_extra.envs.atari import game_of, is_atari, make_atari, raw_game
from sb3_extra.envs.games import Game, Opponent
from sb3_extra.envs.images import ImageSize, Pictures, VecPictures
from sb3_extra.envs.layers import find_layer, team_of, vec_layers
from sb3_extra.envs.mask_sources import check_mask_source
from sb3_extra.envs.masks import LAST_MASK_KEY, record_last_masks
from sb3_extra.envs.pixels import WindowVecEnv
from sb3_extra.envs.teams import Team
from sb3_extra.envs.translated import FlatObservations, VecTranslated
from sb3_extra.envs.translation import Actions, Observations, SpaceError, count_rows, describe, is_text, leaves
from sb3_extra.envs.vector import GymVecEnv

#: An id, an environment of any kind, or a function that returns one.
AnyEnv = str | gym.Env | gym.vector.VectorEnv | VecEnv | Callable[[], Any]


def make_env(
    env_id: str, image_size: ImageSize = None, monitor: Callable[[gym.Env], gym.Env] = Monitor, **kwargs: Any
) -> gym.Env:
    """``gymnasium.make`` in a ``Monitor``, as the algorithms call it for an id. An Atari game gets the standard preprocessing.

    :param image_size: For an Atari game, the side or the (height, width) of its screens. None is 84.
    :param monitor: Wraps the environment where its rewards and episodes are still the task's own.
    :param kwargs: The environment's arguments.
    """
    return make_atari(env_id, image_size, monitor, **kwargs) if is_atari(env_id) else monitor(gym.make(env_id, **kwargs))


def _make(source: Any, image_size: ImageSize, preprocesses_atari: bool) -> Any:
    """The environment itself, from an id or a function."""
    if callable(source) and not isinstance(source, gym.Env | gym.vector.VectorEnv | VecEnv):
        source = source()
    if not isinstance(source, str):
        return source
    make: Any = partial(make_env, image_size=image_size) if is_atari(source) and preprocesses_atari else gym.make
    try:
        return make(source, render_mode="rgb_array")  # As in SB3, so that videos can be recorded.
    except TypeError:
        return make(source)


def _as_gymnasium(env: Any) -> gym.Env:
    kind = f"{type(env).__module__}.{type(env).__qualname__}"
    try:
        return _patch_env(env)
    except (ValueError, ImportError):
        if hasattr(env, "step") and hasattr(env, "reset"):
            raise ValueError(
                f"`env` is a {kind}, which doesn't derive from gymnasium.Env. If it was written for the old `gym`, wrap it in "
                "shimmy.GymV21CompatibilityV0(env=env), or GymV26CompatibilityV0 if its step() returns five values."
            ) from None
        raise ValueError(
            f"`env` must be an id, a gymnasium.Env, a VectorEnv, a VecEnv or a function that returns one. Got {env!r}."
        ) from None


def _as_one_agent(env: Any, opponent: Opponent, names_agents: bool | None) -> Any:
    """A team as a vector environment, or a game as the task of one player. Any other environment stays as it is."""
    if not has_agents(env):
        return env
    from pettingzoo import AECEnv, utils

    takes_turns = isinstance(env, AECEnv)
    if opponent is not None or (takes_turns and not env.metadata.get("is_parallelizable")):
        return Game(env if takes_turns else utils.parallel_to_aec(env), opponent)
    return Team(utils.aec_to_parallel(env) if takes_turns else env, names_agents)


def warn_of_text(space: spaces.Space) -> None:
    if names := [describe("observation", path) for path, part in leaves(space) if is_text(part)]:
        warnings.warn(
            f"The policy doesn't see {' or '.join(names)}, since text is left out. Encode it as numbers if it matters.",
            stacklevel=2,
        )


def flat_observations(env: gym.Env) -> gym.Env:
    """The environment as one of SB3's ``VecEnv`` can hold it. A model that gets it still learns of the original space."""
    return FlatObservations(env) if Observations(env.observation_space).is_needed else env


def make_member(source: Any) -> gym.Env:
    """One environment of a ``DummyVecEnv``, from an id, a function or an environment."""
    env = flat_observations(_as_gymnasium(_make(source, None, True)))
    return env if is_wrapped(env, Monitor) else Monitor(env)


def _without_supersuits_wrapper(env: VecEnv) -> VecEnv:
    """SuperSuit passes a ``VectorEnv`` off as a ``VecEnv``, which hides its time limits and can't be seeded."""
    *wrappers, base = vec_layers(env)
    if isinstance(base, VecEnv):
        return env
    if len(wrappers) == 1:
        return GymVecEnv(base)
    parent: Any = wrappers[-2]
    parent.venv = GymVecEnv(base)
    return env


def _bound_clipped_actions(env: VecEnv) -> None:
    """Gymnasium's ``ClipAction`` declares no bounds, so ask the wrapper where it clips, and declare that."""
    space = env.action_space
    if not isinstance(space, spaces.Box) or space.is_bounded():
        return
    if (method := next((name for name in ("action", "actions") if env.has_attr(name)), None)) is None:
        return

    def passed_on(action: np.ndarray) -> np.ndarray:
        if method == "action":
            return np.asarray(env.env_method(method, action)[0])
        return np.array(env.env_method(method, np.stack([action] * env.num_envs))[0][0])

    is_clip = isinstance(env.unwrapped, GymVecEnv) or env.env_is_wrapped(gym.wrappers.ClipAction)[0]
    ends = [passed_on(end) for end in (space.low, space.high)] if is_clip else []
    if ends and all(end.shape == space.shape and np.array_equal(passed_on(end), end) for end in ends):
        bounded = spaces.Box(ends[0].astype(space.dtype), ends[1].astype(space.dtype), dtype=space.dtype.type)
        for layer in vec_layers(env):
            if layer.action_space == space:
                layer.action_space = bounded


def vectorize(
    source: Any,
    image_size: ImageSize = None,
    preprocesses_atari: bool = True,
    opponent: Opponent = None,
    names_agents: bool | None = None,
) -> VecEnv:
    """Any environment as a ``VecEnv``, whose spaces are not yet translated.

    :param opponent: Plays the other agents of a PettingZoo environment.
    :param names_agents: As for :class:`Team`.
    """
    made = _make(source, image_size, preprocesses_atari)
    env = _as_one_agent(made, opponent, names_agents)
    venv: VecEnv
    if isinstance(env, VecEnv):
        venv = _without_supersuits_wrapper(env)
    elif type(env) is gym.vector.SyncVectorEnv:
        venv = WindowVecEnv([partial(make_member, member) for member in env.envs])
    elif isinstance(env, gym.vector.VectorEnv):
        venv = GymVecEnv(env)
    else:
        venv = WindowVecEnv([partial(make_member, env)])
        venv.is_single = True
        if env is made and made is not source:
            venv.source = partial(_make, source, image_size, preprocesses_atari)
    warn_of_text(getattr(env, "single_observation_space", env.observation_space))
    _bound_clipped_actions(venv)
    return venv


def check_actions(space: spaces.Space, supported: tuple[type[spaces.Space], ...], algorithm: str) -> None:
    """Refuse actions that the algorithm can't take. Inside a Dict or a Tuple, a MultiBinary counts as discrete."""
    for path, part in leaves(space):
        if not isinstance(part, supported) and not (path and isinstance(part, spaces.MultiBinary)):
            raise SpaceError(
                f"{algorithm} needs {' or '.join(kind.__name__ for kind in supported)} actions, but "
                f"`{describe('action_space', path)}` is {part}. For Box and MultiBinary actions, use sb3_extra.SDAC."
            )


def _own_observations(env: VecEnv) -> Observations:
    """An environment may have been flattened before, by a member's wrapper or for another model."""
    space = env.observation_space
    if not isinstance(space, spaces.Dict):
        return Observations(space)
    found = [layer.own_observations for layer in vec_layers(env) if isinstance(layer, VecTranslated)]
    found += env.get_attr("own_observations", [0]) if env.has_attr("own_observations") else []
    return next((part for part in found if part.is_needed and {*part.paths} == {*space}), None) or Observations(space)


def _translated_actions(env: VecEnv) -> Actions | None:
    translators = (layer for layer in vec_layers(env) if isinstance(layer, VecTranslated))
    return next((layer.own_actions for layer in translators if layer.own_actions.is_needed), None)


@dataclass(frozen=True)
class Adapter:
    """How a model's spaces follow from its environment's own, and where the environment has its action masks.

    :param observation_space: The model's, in which a picture may have its channels at either end.
    :param observations: Flattens nested observations.
    :param pictures: Then shrinks or restacks the pictures among them, if any need that.
    :param mask_source: "method", "info", "observation", or None without masks.
    :param preprocesses_atari: Whether an Atari game gets the standard preprocessing.
    :param agents: A team's agents, if each one's observation holds its index among them.
    :param opponent: Plays the other agents of a PettingZoo environment.
    """

    observation_space: spaces.Space
    observations: Observations
    pictures: Pictures | None
    actions: Actions
    mask_source: str | None = None
    preprocesses_atari: bool = False
    agents: tuple[str, ...] = ()
    opponent: Opponent = None

    @classmethod
    def fit(cls, env: VecEnv, n_bins: int, image_size: ImageSize) -> "Adapter":
        """The adapter, as yet without masks, for a new model's environment.

        :param n_bins: The choices for each dimension of a Box inside a Dict or Tuple action.
        """
        space, is_atari_game = Observations(env.observation_space).space, game_of(env) is not None
        pictures = None if is_atari_game and image_size is None else Pictures.fit(space, image_size)
        # An environment that another model has adapted keeps what was done to it.
        if pictures is None and (layer := find_layer(env, VecPictures)) and layer.observation_space == env.observation_space:
            pictures = layer.pictures
        actions = _translated_actions(env) or Actions(env.action_space, n_bins)
        agents = tuple(map(str, team.indices)) if (team := team_of(env)) is not None and team.names_agents else ()
        space = space if pictures is None else pictures.space
        return cls(space, _own_observations(env), pictures, actions, preprocesses_atari=is_atari_game, agents=agents)

    @property
    def uses_masks(self) -> bool:
        return self.mask_source is not None

    def vectorize(self, source: Any) -> VecEnv:
        """:func:`vectorize`, with an Atari game or a team made as the model's own was."""
        if not self.preprocesses_atari:
            return vectorize(source, None, False, self.opponent, bool(self.agents))
        shape: Any = (self.pictures.own_space if self.pictures else self.observations.space).shape
        size = shape[-2:] if len(shape) > 1 else None
        if not isinstance(source, str) and (game := raw_game(source := _make(source, size, True))) is not None:
            source = partial(make_env, game[0], size, **game[1])
        return vectorize(source, size)

    def translate(self, env: VecEnv) -> VecEnv:
        """Give a ``VecEnv`` the model's spaces. One that has them stays as it is."""
        observations, given = Observations(env.observation_space), _translated_actions(env)
        own_space = env.action_space if given is None else given.own_space
        # A Dict may have its keys in another order, unless that order has been translated already.
        if own_space != self.actions.own_space or (given is not None and [*given.grids] != [*self.actions.grids]):
            raise SpaceError(f"Action spaces do not match: {self.actions.own_space} != {own_space}")
        if observations.is_needed or (self.actions.is_needed and given is None):
            env = VecTranslated(env, observations, self.actions if given is None else Actions(env.action_space, 2))
        if self.pictures is not None and env.observation_space == self.pictures.own_space:
            env = VecPictures(env, self.pictures)
        return BaseAlgorithm._wrap_env(env)

    def add_masks(self, env: VecEnv) -> VecEnv:
        """Make ``env_method("action_masks")`` of a translated environment give its masks, wherever it has them."""
        layer = find_layer(env, VecTranslated)
        if self.mask_source is None or (layer is not None and layer.mask_source is not None):
            return env
        check_mask_source(env, self.mask_source, self.actions)
        if self.mask_source == "method":
            record_last_masks(env)
        elif layer is None:
            env = layer = VecTranslated(env, Observations(env.observation_space), self.actions)
        if layer is not None:
            layer.mask_source = self.mask_source
        return env

    def current_masks(self, env: VecEnv) -> np.ndarray:
        """The legal choices (n_envs, choices) in an adapted environment's current state, as a new array."""
        layer: Any = env
        while isinstance(layer, VecEnvWrapper):
            if isinstance(layer, VecTranslated) and layer.mask_source is not None:
                return layer.masks()
            layer = layer.venv
        return self.actions.masks(env.env_method("action_masks"), env.num_envs)

    def last_mask(self, info: dict[str, Any]) -> np.ndarray | None:
        """The legal choices in the state in which a time limit ended an episode, or None if they are not known."""
        mask = info.get(LAST_MASK_KEY)
        return None if mask is None else self.actions.masks([mask], 1, may_be_empty=True)[0]

    def with_agent(self, observation: Any, agent: Any) -> Any:
        """One agent's observation, with its index if the policy takes that."""
        if self.agents and str(agent) not in self.agents:
            raise ValueError(f"`agent` must be one of {', '.join(self.agents)}, not {agent!r}.")
        return with_agent(observation, self.agents.index(str(agent))) if self.agents else observation

    def act(self, policy: Any, observation: Any, mask: Any, state: Any) -> tuple[Any, Any]:
        """``predict`` for one observation, deterministically, by any policy with the model's spaces."""
        observation, masks = self.read(observation, mask)
        action, state = policy.predict(observation, state, None, True, **{} if masks is None else {"action_masks": masks})
        return self.actions.to_env(action), state

    def read(self, observation: Any, action_masks: Any) -> tuple[Any, np.ndarray | None]:
        """What a user passes to ``predict``, as an observation in SB3's spaces and checked masks (rows, choices)."""
        if self.agents and not (isinstance(observation, dict) and AGENT_KEY in observation):
            raise ValueError("This team's agents see alike, so the policy is told who is acting. Pass `agent=` to `predict`.")
        observation = self.observations.read(observation)
        if self.pictures is not None:
            observation = self.pictures.convert(observation)
        if action_masks is None and self.mask_source is None:
            return observation, None
        n_rows = count_rows(observation, self.observation_space)
        if action_masks is None and self.mask_source == "observation":
            action_masks = self.actions.masks_in(observation, n_rows)
        if action_masks is None:
            place = "env.action_masks()" if self.mask_source == "method" else 'info["action_mask"]'
            raise ValueError(
                f"This model obeys action masks, and without them it may pick an illegal action. Pass `action_masks={place}`. "
                "SB3's evaluate_policy and EvalCallback pass none, so use those of sb3_contrib.common.maskable, with "
                "`model.wrap_env(env)`. To ignore the masks, give `action_masks=False` to the constructor or to `load`."
            )
        return observation, self.actions.masks(action_masks, n_rows)
