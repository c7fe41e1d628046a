"""A PettingZoo ``AECEnv``, in which players take turns, as the task of one player.

The learner takes a random seat in each game. Its transition runs from its move to its next, with all that it was paid in
between. The other seats go to its present self, to an earlier self, to a random player or to the user's own opponent.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from stable_baselines3.common.monitor import Monitor

from sb3_extra.envs.agents import shared_spaces
from sb3_extra.envs.masks import MASK_KEY
from sb3_extra.envs.self_play import Pool, SelfPlayer
from sb3_extra.envs.translation import Actions

#: A function from an observation to an action, or a model.
Opponent = Any
#: Gives an agent's action for its observation and its mask, which may be None.
Move = Callable[[Any, Any, Any], Any]

#: The share of the games of self-play that are against the pool.
_POOL_SHARE = 0.1
#: A game of self-play begins with random moves, on average this share of the longest game's. Nothing learns from them. So the
#: learner meets all kinds of position, and goes on against good play. A random opponent would teach it to gamble.
_OPENING_SHARE = 1 / 3
#: A game that judges a policy against the pool begins with so many random moves, or the two would repeat one game.
_BENCHMARK_OPENING = 2
#: A random move has so many choices for each dimension of a Box.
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
        #: The moves of all players in this game, and in the longest so far.
        self.n_moves = self.most_moves = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        while True:  # A game may end before this player's first move.
            self.game.reset(seed=seed, options=options)
            self.agent = self.game.agents[self.np_random.integers(len(self.game.agents))]
            self.returns, self.n_moves = dict.fromkeys(self.game.possible_agents, 0.0), 0
            obs, _, terminated, truncated, info = self._until_own_turn(self.opening)
            if not (terminated or truncated):
                return obs, info
            seed, self.opening = None, self.opening // 2

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._play(action)
        outcome = self._until_own_turn()
        if outcome[2] or outcome[3]:
            self.game.step(None)
            while self.game.agents and any(self._last()[2:4]):  # The result depends on what the others were paid.
                self.game.step(None)
        return outcome

    def _play(self, action: Any) -> None:
        self.game.step(action)
        self.n_moves += 1
        self.most_moves = max(self.most_moves, self.n_moves)

    def _last(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.game.last()
        self.returns[self.game.agent_selection] += reward
        return obs, reward, terminated, truncated, dict(info)

    def _until_own_turn(self, n_random: int = 0) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        while True:
            outcome = obs, _, terminated, truncated, info = self._last()
            agent, has_ended = self.game.agent_selection, terminated or truncated
            if agent == self.agent and (has_ended or n_random <= 0):
                return copy.deepcopy(outcome) if has_ended else outcome
            mask = obs[MASK_KEY] if isinstance(obs, dict) and MASK_KEY in obs else info.get(MASK_KEY)
            if has_ended:
                self.game.step(None)
            else:
                self._play(self.random_move(mask) if n_random > 0 else self.move(agent, obs, mask))
            n_random -= 1

    def random_move(self, mask: Any) -> Any:
        return self.choices.random(self.np_random, mask)

    def result(self) -> str:
        """Of the game that has just ended, by who was paid the most."""
        own, best = self.returns[self.agent], max(paid for agent, paid in self.returns.items() if agent != self.agent)
        return "wins" if own > best else "draws" if own == best else "losses"

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class Game(gym.Wrapper):
    """Chooses each game's opponent, and adds the result against that kind of opponent to ``info["episode"]``.

    Playing itself says nothing about a policy. So, outside training, every other game is against a random player, and the
    rest are against the user's opponent or else the pool.

    :param opponent: Takes the place of self-play.
    """

    # A checkpoint saves no slot. The model fills these again.
    __slots__ = ("opponent", "self_player")
    opponent: Opponent
    self_player: SelfPlayer

    def __init__(self, game: Any, opponent: Opponent = None) -> None:
        if opponent is not None and not callable(opponent) and not hasattr(opponent, "predict"):
            raise ValueError(f"`opponent` must be a model or a function from an observation to an action, not {opponent!r}.")
        if len(game.possible_agents) < 2:
            raise ValueError("A game needs two players. Write a task for one as a gymnasium.Env.")
        self.seat = Seat(game)
        super().__init__(Monitor(self.seat))
        self.opponent, self.is_self_play, self.pool = opponent, opponent is None, Pool()
        #: Whether a model trains here. A reset with ``options={"benchmark": True}`` overrules it for one game.
        self.is_training = False

    def join(self, self_player: SelfPlayer, pool: Pool, opponent: Opponent, to_train: bool) -> None:
        """Play against a model's opponents from now on."""
        if self.is_training and self.is_self_play != (opponent is None):
            raise ValueError(
                f"This run plays against {'itself' if self.is_self_play else 'a fixed opponent'}, so it needs "
                f"{'no' if self.is_self_play else 'that'} `opponent=`. To change that, `load` it with a new environment."
            )
        self.self_player, self.pool, self.opponent, self.is_self_play = self_player, pool, opponent, opponent is None
        self.is_training |= to_train
        self.seat.move = self._move

    def _choose_kind(self) -> str:
        draw = self.np_random.random()
        if self.is_benchmark and draw < 0.5:
            return "random"
        if not self.is_self_play:
            return "opponent"
        if self.pool.members and (self.is_benchmark or draw < _POOL_SHARE):
            return "pool"
        return "random" if self.is_benchmark else "self"

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        self.is_benchmark = options.pop("benchmark", False) or not self.is_training
        gym.Env.reset(self.seat, seed=seed)
        generator, members = self.np_random, self.pool.members
        self.kind = self._choose_kind()
        self.member = members[generator.integers(len(members))] if self.kind == "pool" else None
        self.memories: dict[Any, Any] = {}
        if self.is_self_play and not self.is_benchmark:
            self.seat.opening = int(generator.geometric(1 / (1 + _OPENING_SHARE * self.seat.most_moves))) - 1
        else:
            self.seat.opening = _BENCHMARK_OPENING if self.kind == "pool" else 0
        self.seat.move = self._move
        return self.env.reset(seed=None if seed is None else int(generator.integers(2**31)), options=options or None)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        outcome = *_, terminated, truncated, info = self.env.step(action)
        if self.is_self_play and not self.is_benchmark:
            self.pool.count_steps(1, self.self_player.policy)
        if (terminated or truncated) and self.kind != "self":
            result = self.seat.result()
            info["episode"] |= {f"{name}_vs_{self.kind}": float(name == result) for name in ("wins", "draws", "losses")}
        return outcome

    def _move(self, agent: Any, obs: Any, mask: Any) -> Any:
        if self.kind == "opponent":
            action, self.memories[agent] = _ask(self.opponent, obs, mask, self.memories.get(agent))
        elif self.kind == "random":
            action = self.seat.random_move(mask)
        else:
            action, self.memories[agent] = self.self_player.move(self.member, obs, mask, self.memories.get(agent))
        return action


def _ask(opponent: Opponent, obs: Any, mask: Any, memory: Any) -> tuple[Any, Any]:
    """The action of the user's opponent, and its next memory."""
    if not hasattr(opponent, "predict"):
        return opponent(obs), None
    takes_mask = mask is not None and "action_masks" in inspect.signature(opponent.predict).parameters
    return opponent.predict(obs, memory, deterministic=True, **{"action_masks": mask} if takes_mask else {})


class Benchmark(gym.Wrapper):
    """Has a :class:`Game` beneath it play against the opponents that a policy is judged by."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options={**(options or {}), "benchmark": True})
