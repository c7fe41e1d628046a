"""A PettingZoo ``AECEnv``, in which players take turns, as the task of one player.

The learner takes a random seat in each game. Its transition runs from its move to its next, with all that it was paid in
between. The other seats go to its present self, to an earlier self, to a random player or to the user's own opponent.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy

from sb3_extra.envs.agents import shared_spaces
from sb3_extra.envs.masks import MASK_KEY
from sb3_extra.envs.translation import Actions

#: A function from an observation to an action, or a model.
Opponent = Any
#: Gives an agent's action for its observation and its mask, which may be None.
Move = Callable[[Any, Any, Any], Any]
#: Takes a policy, an observation, its mask and the policy's memory, and gives the action and the next memory.
Act = Callable[[BasePolicy, Any, Any, Any], tuple[Any, Any]]

#: How often each kind of opponent is met in self-play.
_SELF_PLAY = {"self": 0.5, "pool": 0.4, "random": 0.1}
#: A game of self-play begins with so many random moves on average, so that both sides learn every opening,
#: and two deterministic players don't repeat one game.
_MEAN_OPENING = 2
_POOL_SIZE, _FIRST_INTERVAL = 16, 500
_BINS = 11


class Seat(gym.Env):
    """One player's view of a game. ``move`` must be set, and moves for the others."""

    # A slot is no part of the state that a checkpoint saves.
    __slots__ = ("move",)
    move: Move

    def __init__(self, game: Any) -> None:
        self.game, self.metadata, self.render_mode = game, game.metadata, getattr(game.unwrapped, "render_mode", None)
        self.observation_space, self.action_space = shared_spaces(game)
        self.choices = Actions(self.action_space, _BINS)
        #: So many moves at the start of the next game are random ones, in every seat.
        self.opening = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        while True:  # The others may end a game before this seat's first move.
            self.game.reset(seed=seed, options=options)
            self.seat = self.game.agents[self.np_random.integers(len(self.game.agents))]
            self.returns = dict.fromkeys(self.game.possible_agents, 0.0)
            obs, _, terminated, truncated, info = self._until_own_turn(self.opening)
            if not (terminated or truncated):
                return obs, info
            seed, self.opening = None, self.opening // 2

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.game.step(action)
        outcome = self._until_own_turn()
        if outcome[2] or outcome[3]:
            self.game.step(None)
            while self.game.agents and any(self._last()[2:4]):  # The result depends on what the others were paid.
                self.game.step(None)
        return outcome

    def _last(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.game.last()
        self.returns[self.game.agent_selection] += reward
        return obs, reward, terminated, truncated, dict(info)

    def _until_own_turn(self, n_random: int = 0) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        while True:
            outcome = obs, _, terminated, truncated, info = self._last()
            agent, has_ended = self.game.agent_selection, terminated or truncated
            if agent == self.seat and (has_ended or n_random <= 0):
                return copy.deepcopy(outcome) if has_ended else outcome
            mask = obs[MASK_KEY] if isinstance(obs, dict) and MASK_KEY in obs else info.get(MASK_KEY)
            self.game.step(None if has_ended else self.random_move(mask) if n_random > 0 else self.move(agent, obs, mask))
            n_random -= 1

    def random_move(self, mask: Any) -> Any:
        choices = self.choices
        legal = np.ones(sum(choices.sizes), bool) if mask is None else choices.masks(mask, 1)[0]
        draws = np.split(legal * (1 + self.np_random.random(len(legal))), np.cumsum(choices.sizes)[:-1])
        bins = np.array([part.argmax() for part in draws])
        return choices.to_env(bins) if choices.is_needed else choices.grids[()].to_env(bins[None])[0]

    def result(self) -> str:
        """Of the game that has just ended, by who was paid the most."""
        own, best = self.returns[self.seat], max(paid for agent, paid in self.returns.items() if agent != self.seat)
        return "wins" if own > best else "draws" if own == best else "losses"

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class Pool:
    """Earlier weights, evenly spread over the run. When it is full, every other one goes and the interval doubles."""

    def __init__(self) -> None:
        self.weights: list[list[th.Tensor]] = []
        self.n_steps, self.interval = 0, _FIRST_INTERVAL

    def count_step(self, policy: BasePolicy) -> None:
        self.n_steps += 1
        if self.n_steps % self.interval == 0:
            self.weights.append([tensor.to("cpu", copy=True) for tensor in policy.state_dict().values()])
            if len(self.weights) == _POOL_SIZE:
                self.weights, self.interval = self.weights[1::2], 2 * self.interval


class Learner:
    """The policy that is being trained, and how it or an earlier self makes a move."""

    def __init__(self, policy: BasePolicy, act: Act) -> None:
        self.policy, self.act = policy, act
        self._earlier: tuple[BasePolicy, list[th.Tensor]] | None = None
        self._loaded: list[th.Tensor] | None = None

    def with_weights(self, weights: list[th.Tensor]) -> BasePolicy:
        """One copy of the policy serves for all earlier selves."""
        if self._earlier is None:
            twin = copy.deepcopy(self.policy, {id(getattr(self.policy, "action_dist", None)): None})
            self._earlier = twin, list(twin.state_dict().values())
        if weights is not self._loaded:
            for tensor, saved in zip(self._earlier[1], weights, strict=True):
                tensor.copy_(saved)
            self._loaded = weights
        return self._earlier[0]


class Game(gym.Wrapper):
    """Chooses each game's opponent, and adds the result against that kind of opponent to ``info["episode"]``.

    Playing itself says nothing about a policy. So, outside training, every other game is against a random player, and the
    rest are against the user's opponent or else the pool.

    :param opponent: Takes the place of self-play.
    """

    # A checkpoint saves no slot. The model fills these again.
    __slots__ = ("learner", "opponent")
    learner: Learner
    opponent: Opponent
    #: Whether a model trains in this environment. A reset with ``options={"benchmark": True}`` overrules it for one game.
    is_training = False

    def __init__(self, game: Any, opponent: Opponent = None) -> None:
        if opponent is not None and not callable(opponent) and not hasattr(opponent, "predict"):
            raise ValueError(f"`opponent` must be a model or a function from an observation to an action, not {opponent!r}.")
        if len(game.possible_agents) < 2:
            raise ValueError("A game needs two players. Write a task for one as a gymnasium.Env.")
        super().__init__(Monitor(Seat(game)))
        self.opponent, self.is_self_play, self.pool = opponent, opponent is None, Pool()

    def join(self, learner: Learner, opponent: Opponent) -> None:
        """Begin or go on training a model, which has this opponent."""
        if self.is_self_play != (opponent is None):
            raise ValueError(
                f"This run plays against {'itself' if self.is_self_play else 'a fixed opponent'}, so it needs "
                f"{'no' if self.is_self_play else 'that'} `opponent=`. To change that, `load` it with a new environment."
            )
        self.learner, self.opponent, self.is_training = learner, opponent, True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        self.is_benchmark = options.pop("benchmark", False) or not self.is_training
        gym.Env.reset(self.unwrapped, seed=seed)
        generator, rival = self.np_random, "pool" if self.is_self_play else "opponent"
        if self.is_benchmark:
            self.kind = rival if generator.random() < 0.5 else "random"
        else:
            self.kind = generator.choice([*_SELF_PLAY], p=[*_SELF_PLAY.values()]) if self.is_self_play else rival
        self.kind = "random" if self.kind == "pool" and not self.pool.weights else str(self.kind)
        self.member = self.pool.weights[generator.integers(len(self.pool.weights))] if self.kind == "pool" else None
        self._seat().opening = int(generator.geometric(1 / (1 + _MEAN_OPENING))) - 1 if self.kind in ("self", "pool") else 0
        self.memories: dict[Any, Any] = {}
        self._seat().move = self._move
        return self.env.reset(seed=None if seed is None else int(generator.integers(2**31)), options=options or None)

    def _seat(self) -> Any:
        return self.unwrapped

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._seat().move = self._move  # A resumed run begins with a step.
        outcome = *_, terminated, truncated, info = self.env.step(action)
        if self.is_self_play and not self.is_benchmark:
            self.pool.count_step(self.learner.policy)
        if (terminated or truncated) and self.kind != "self":
            result = self._seat().result()
            info["episode"] |= {f"{name}_vs_{self.kind}": float(name == result) for name in ("wins", "draws", "losses")}
        return outcome

    def _move(self, agent: Any, obs: Any, mask: Any) -> Any:
        memory = self.memories.get(agent)
        if self.kind == "opponent":
            if not hasattr(self.opponent, "predict"):
                return self.opponent(obs)
            takes_mask = mask is not None and "action_masks" in inspect.signature(self.opponent.predict).parameters
            masks = {"action_masks": mask} if takes_mask else {}
            action, self.memories[agent] = self.opponent.predict(obs, memory, deterministic=True, **masks)
            return action
        if self.kind == "random":
            return self._seat().random_move(mask)
        policy = self.learner.policy if self.member is None else self.learner.with_weights(self.member)
        action, self.memories[agent] = self.learner.act(policy, obs, mask, memory)
        return action


class Benchmark(gym.Wrapper):
    """Has a :class:`Game` beneath it play against the opponents that a policy is judged by."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options={**(options or {}), "benchmark": True})
