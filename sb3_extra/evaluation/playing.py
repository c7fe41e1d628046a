"""Play episodes, and say what happened in each."""

import contextlib
import inspect
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from sb3_contrib.common.maskable.utils import get_action_masks
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_extra.envs.adapter import Adapter
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.envs.layers import all_layers, team_of
from sb3_extra.evaluation.baselines import Baseline, OtherModel, Rule
from sb3_extra.evaluation.thresholds import time_limit
from sb3_extra.evaluation.units import Tally, frozen, tallied
from sb3_extra.saving.statistics import Statistics

#: Where an episode is cut if the task states no time limit. It is Atari's 30 minutes of play.
MAX_EPISODE_STEPS = 27_000
#: A reset takes about as long as so many steps.
RESET_STEPS = 3
FEW_EPISODES = 3


class Actor(Protocol):
    def predict(self, observation: Any, state: Any, episode_start: Any, deterministic: bool, /) -> tuple[Any, Any]: ...


@runtime_checkable
class OwnModel(Protocol):
    """What this package's models tell about their masks and their normalisation, and other SB3 models don't."""

    @property
    def adapter(self) -> Adapter: ...

    def wrap_env(self, env: VecEnv) -> VecEnv: ...

    def get_statistics(self) -> Statistics | None: ...


@dataclass(frozen=True)
class Episode:
    #: The return, in the task's own units.
    score: float
    length: int
    #: Whether the task ended it, and not a time limit.
    terminated: bool = False
    #: Whether it was abandoned before any end.
    cut: bool = False
    last_reward: float = 0.0
    #: The last ``info["is_success"]``, if there was one.
    success: bool | None = None
    #: The sum of ``info["cost"]``, for a model with a ``cost_limit``.
    cost: float | None = None
    #: The user's own numbers from the last ``info``.
    info: dict[str, float] = field(default_factory=dict)


def read_number(info: dict[str, Any], key: str, asker: str) -> float:
    """A finite number from an ``info``, or an error that names the argument which asked for it."""
    if key not in info:
        raise ValueError(f"`{asker}` needs info[{key!r}] from the environment's step(), which gave only {list(info)}.")
    value = np.asarray(info[key])
    if value.size != 1 or value.dtype.kind not in "biuf" or not math.isfinite(number := float(value.item())):
        raise ValueError(f"`{asker}` needs info[{key!r}] to be one finite number, and the environment gave {info[key]!r}.")
    return number


def own_numbers(info: dict[str, Any], keywords: Sequence[str]) -> dict[str, float]:
    """Those of an episode's last ``info`` that ``keywords`` names, and those that a ``Monitor`` was told to keep."""
    kept = {key: value for key, value in info.get("episode", {}).items() if key not in ("r", "l", "t") and key[0] != "_"}
    found = {key: float(value) for key, value in kept.items() if isinstance(value, numbers.Real) and key != "is_success"}
    return found | {key: read_number(info, key, "info_keywords") for key in keywords}


class _Turn(NamedTuple):
    env: VecEnv
    actor: Any
    #: Gives the masks that the actor needs, if it needs any.
    masks: Callable[[VecEnv], Any] | None
    tallies: list[Tally]


def _masks_of(model: BaseAlgorithm, env: VecEnv) -> Callable[[VecEnv], Any] | None:
    if isinstance(model, OwnModel):
        return model.adapter.current_masks if model.adapter.uses_masks else None
    takes_masks = "action_masks" in inspect.signature(model.predict).parameters
    return get_action_masks if takes_masks and env.has_attr("action_masks") else None


def _statistics_of(model: BaseAlgorithm) -> Statistics:
    if isinstance(model, OwnModel):
        return model.get_statistics() or Statistics()
    return Statistics() if model.env is None else Statistics.of(model.env)


class Player:
    """Plays a model, or an actor in its place, with the model's masks, memory and observation statistics.

    :param env: Where to play. Several take turns.
    :param info_keywords: Numbers to take from each episode's last ``info``.
    """

    def __init__(
        self,
        model: BaseAlgorithm,
        env: VecEnv | Sequence[VecEnv],
        *,
        deterministic: bool = True,
        info_keywords: Sequence[str] = (),
    ) -> None:
        self.model, self.envs = model, [env] if isinstance(env, VecEnv) else list(env)
        self.deterministic, self.info_keywords = deterministic, info_keywords
        self.counts_cost = getattr(model, "cost_limit", None) is not None
        #: The task's own time limit, if it states one.
        self.limit = time_limit(self.envs[0])
        #: An episode is cut after so many steps.
        self.horizon = max(self.limit or 0, MAX_EPISODE_STEPS)
        #: At this ``time.monotonic()``, playing stops and the running episodes are dropped.
        self.deadline = math.inf
        #: The steps taken so far, with ``RESET_STEPS`` for each reset.
        self.n_steps = 0

    def play(
        self, n_episodes: int, seed: int, actor: Actor | Baseline | None = None, max_steps: float = math.inf
    ) -> list[Episode]:
        """Episode j starts from ``seed + j``. All that start together are played to their ends, so length plays no part.

        :param actor: Plays in the model's place: an object with a ``predict`` that sees what the model would, another
            model, or a function from one of the environment's own observations to an action.
        :param max_steps: Once so many are taken and a few episodes have ended, no other begins.
        """
        episodes: list[Episode] = []
        last_step = self.n_steps + max_steps
        with self._turns(actor) as turns:
            while len(episodes) < n_episodes and (self.n_steps < last_step or len(episodes) < FEW_EPISODES):
                turn = turns[(seed + len(episodes)) % len(turns)]
                rows = range(1 if team_of(turn.env) else min(turn.env.num_envs, n_episodes - len(episodes)))
                first: dict[int, Episode] = {}
                for ended in self._run(turn, seed + len(episodes), self.horizon):
                    if ended:
                        first = ended | first
                        if all(row in first for row in rows):
                            break
                    if time.monotonic() > self.deadline:
                        return episodes
                episodes += [first[row] for row in rows]
                if time.monotonic() > self.deadline:
                    break
        return episodes

    def steps(self, seed: int) -> Iterator[list[Episode]]:
        """Play the model for ever. After each step, this gives the episodes that it ended."""
        with self._turns(None) as turns:
            for ended in self._run(turns[0], seed, math.inf):
                yield list(ended.values())

    @contextlib.contextmanager
    def _turns(self, actor: Actor | Baseline | None) -> Iterator[list[_Turn]]:
        """Inside the block, every environment has the statistics of the model that plays, and they stand still."""
        statistics, turns = _statistics_of(self.model), []
        with contextlib.ExitStack() as undo:
            for env in self.envs:
                statistics.put_into(env)
                undo.enter_context(frozen(env, raw=isinstance(actor, BaseAlgorithm)))
                tallies = undo.enter_context(tallied(env))
                if isinstance(actor, BaseAlgorithm):
                    theirs = _statistics_of(actor)
                    undo.callback(Statistics.of(env).put_into, env)
                    Statistics(gym=theirs.gym).put_into(env)
                    place = env if env.observation_space == actor.observation_space else env.unwrapped
                    turns.append(_Turn(place, OtherModel(actor, theirs.normalizer()), _masks_of(actor, place), tallies))
                elif callable(actor):
                    turns.append(_Turn(env.unwrapped, Rule(actor, env.unwrapped), None, tallies))
                else:
                    turns.append(_Turn(env, actor or self.model, _masks_of(self.model, env), tallies))
            yield turns

    def _run(self, turn: _Turn, seed: int, horizon: float) -> Iterator[dict[int, Episode]]:
        """Reset, and after each step give the episodes that ended, by their environment.

        A return comes from a tally. Where the environments are out of reach, it comes from their monitor or their rewards.
        """
        env, actor, masks, tallies = turn
        n_envs, guard = env.num_envs, FiniteGuard(env, unwrap_vec_normalize(env))
        is_monitored = not tallies and (is_vecenv_wrapped(env, VecMonitor) or env.env_is_wrapped(Monitor)[0])
        is_team = team_of(env) is not None
        for layer in all_layers(env):
            if isinstance(layer, EpisodicLifeEnv):
                layer.was_real_done = True
        resets = [tally.resets for tally in tallies]
        env.seed(seed)
        obs, state, starts = guard.reset(self.model.num_timesteps), None, np.ones(n_envs, bool)
        self.n_steps += RESET_STEPS * n_envs
        # A wrapper for lives may go on with the game that it was in, whose start nobody saw.
        is_whole = [tally.resets > before for tally, before in zip(tallies, resets, strict=True)] or [True] * n_envs
        totals, costs, began = np.zeros(n_envs), np.zeros(n_envs), [0] * n_envs
        for step in itertools.count(1):
            extra = {} if masks is None else {"action_masks": masks(env)}
            actions, state = actor.predict(obs, state, starts, self.deterministic, **extra)
            for tally in tallies:
                tally.finished = None
            obs, rewards, starts, infos = guard.step(actions, self.model.num_timesteps)
            self.n_steps += n_envs
            if not tallies:
                totals += rewards
            if self.counts_cost:
                costs += [0 if IDLE_KEY in info else read_number(info, "cost", "cost_limit") for info in infos]
            ended: dict[int, Episode] = {}
            for index, done in enumerate(starts.tolist()):
                if not done and step < horizon:
                    continue
                info, outcome = infos[index], tallies[index].finished if tallies else None
                if not tallies and done and IDLE_KEY not in info and ("episode" in info or not is_monitored):
                    outcome = info.get("episode", {"r": totals[index]})["r"], rewards[index]
                # The loss of a life is no end of the episode, and the rows of a team share one episode.
                row = 0 if is_team else index
                length, cost = step - began[row], float(costs[index]) if self.counts_cost else None
                if outcome is not None and is_whole[index]:
                    ended[row] = self._episode(*outcome, length, cost, info)
                elif step >= horizon:
                    score = tallies[index].total if tallies else totals[index]
                    ended.setdefault(row, Episode(float(score), length, cut=True, cost=cost))
                if outcome is not None or (IDLE_KEY in info and not is_team):
                    totals[index], costs[index], began[row], is_whole[index] = 0, 0, step, True
            yield ended

    def _episode(self, score: float, last_reward: float, length: int, cost: float | None, info: dict[str, Any]) -> Episode:
        return Episode(
            float(score),
            length,
            terminated=not info.get("TimeLimit.truncated"),
            last_reward=float(last_reward),
            success=None if info.get("is_success") is None else bool(info["is_success"]),
            cost=cost,
            info=own_numbers(info, self.info_keywords),
        )
