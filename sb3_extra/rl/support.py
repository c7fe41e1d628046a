"""Where the atoms of a categorical return distribution lie, and how they follow a task's returns."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_extra.buffers.tools import oldest_first
from sb3_extra.rl.returns import discounted_sums

_RECENT_TRANSITIONS = 100_000
# The lower end is this quantile of the newest returns: a quarter of them, and no fewer than the count.
_CLAMPED_SHARE, _NEWEST_AT_LEAST = 0.005, 2000
ROOM_BELOW, ROOM_ABOVE = 0.1, 0.2
# In widths of the ordinary returns' range: how far a lone reward counts, and how far a bad one that no longer occurs.
_LONE_BELOW, _LONE_ABOVE, _OLD_BELOW = 1, 4, 3
_MOST_OUTLIERS = 32
# Where all rewards have been zero, so is every atom, as near as makes no difference.
_NEXT_TO_NOTHING = 1e-12
# The ends move when they miss by this share of their width, or when this share of it is idle.
_GROW_AT, _SHRINK_AT = 0.04, 0.2
# A start at 0 lowers each logit by this much for each atom between it and 0, up to a limit.
_LOGIT_PER_ATOM, _LARGEST_DROP = 3.0, 10.0
# A value unit is this share of the returns' range. Adam's steps then cross that range in a few hundred updates.
_UNIT_SHARE = 0.05


def check_ends(v_min: float | None, v_max: float | None) -> None:
    if v_min is not None and v_max is not None and v_min >= v_max:
        raise ValueError(f"`v_min` ({v_min}) must be below `v_max` ({v_max}). Leave both out to have them found for you.")


def episode_returns(rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, gamma: float) -> np.ndarray:
    """The discounted returns from the steps whose outcome is known, oldest first. The arrays are (T, n_envs).

    An episode that is still running is left out until it is longer than all that have ended.
    """
    n_rows, finished = len(rewards), (dones > 0).T.ravel()
    terminated = finished & (timeouts == 0).T.ravel()
    ends, rewards = finished.copy(), rewards.T.ravel().astype(np.float64)
    ends[n_rows - 1 :: n_rows] = True
    last = np.flatnonzero(ends)
    lengths = np.diff(last, prepend=-1)
    if gamma < 1:
        # An episode that was cut short would have gone on at about its mean reward. A short one leans on the others'.
        usual = 0.0 if terminated.all() else rewards[~terminated].mean()
        rate = (np.add.reduceat(rewards, last - lengths + 1) + 10 * usual) / (lengths + 10)
        going_on = gamma * np.where(finished[last], 1.0, 1 - terminated.mean())
        rewards[last] += np.where(terminated[last], 0.0, rate * going_on / (1 - going_on))
    known = np.repeat(finished[last] | (lengths > lengths[finished[last]].max(initial=0)), lengths)
    return discounted_sums(rewards, gamma * ~ends).reshape(-1, n_rows).T[known.reshape(-1, n_rows).T]


def without_glitches(rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, gamma: float) -> np.ndarray:
    """Clip the few rewards that dwarf all other returns. They stay the best or the worst that can happen.

    A reward that has come n times may reach n ** 2 times as far as a lone one, so a real prize soon counts in full.
    """
    paid = np.sort(rewards[rewards != 0]).astype(np.float64)
    count = min(len(paid) // 3, _MOST_OUTLIERS)
    if count == 0:
        return rewards
    least, most = min(paid[count], 0), max(paid[-1 - count], 0)
    ordinary = episode_returns(rewards.clip(least, most), dones, timeouts, gamma)
    reach = (max(ordinary.max(), most) - min(ordinary.min(), least)) * np.arange(1, count + 1) ** 2
    least = np.maximum(paid[:count], -_LONE_BELOW * reach).min(initial=least)
    most = np.minimum(paid[::-1][:count], _LONE_ABOVE * reach).max(initial=most)
    return rewards.clip(least, most)


def return_range(
    rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, gamma: float, forget: bool = True
) -> tuple[float, float]:
    """The range that discounted returns seem to take, with room to improve. All arrays are (T, n_envs), oldest first.

    :param forget: Let the lower end rise above bad returns that have stopped occurring.
    """
    rewards = without_glitches(rewards, dones, timeouts, gamma)
    returns = episode_returns(rewards, dones, timeouts, gamma)
    newest = max(len(returns) // 4, _NEWEST_AT_LEAST) if forget else len(returns)
    least, most = min(float(rewards.min()), 0.0), max(float(rewards.max()), 0.0)
    newest_rewards = rewards.ravel()[-(newest + rewards.size - len(returns)) :]
    low, high = min(np.quantile(returns[-newest:], _CLAMPED_SHARE), newest_rewards.min(), 0.0), max(returns.max(), most)
    # A penalty that the agent has learned to avoid must go on looking bad.
    low = min(low, max(least, -_OLD_BELOW * (high - low) or least))
    horizon = 1.0 if (dones > timeouts).all() else 1 / max(1 - gamma, 1e-12)
    width = high - low
    return float(max(low - ROOM_BELOW * width, least * horizon)), float(min(high + ROOM_ABOVE * width, most * horizon))


def buffer_range(
    buffer: ReplayBuffer,
    env: VecNormalize | None,
    gamma: float,
    bonus: float = 0.0,
    forget: bool = True,
    cost_weight: float = 0.0,
) -> tuple[float, float]:
    """:func:`return_range` of a buffer's recent rewards, as the critic sees them.

    :param bonus: What is added to the reward at a termination.
    :param cost_weight: What each unit of a step's cost takes from its reward, in the task's own units.
    """
    rows = oldest_first(buffer)[-max(_RECENT_TRANSITIONS // buffer.n_envs, 1) if forget else 0 :]
    dones, timeouts = buffer.dones[rows], buffer.timeouts[rows]
    rewards = buffer._normalize_reward(buffer.rewards[rows], env) + bonus * (dones > timeouts)
    if cost_weight:
        unit = 1.0 if env is None else float(env.unnormalize_reward(np.ones(())))
        rewards = rewards - cost_weight / unit * buffer.costs[rows]  # type: ignore[attr-defined]
    if not rewards.any() and len(rows) < buffer.size():
        return buffer_range(buffer, env, gamma, bonus, False, cost_weight)
    low, high = return_range(rewards, dones, timeouts, gamma, forget)
    if isinstance(buffer, HerReplayBuffer):
        # Hindsight pays rewards that the buffer doesn't hold, and may pay them at every step.
        relabelled = buffer.sample(1024, env).rewards
        horizon = 1 / (1 - gamma) if gamma < 1 else float(buffer.ep_length.max())
        low, high = min(low, relabelled.min().item() * horizon), max(high, relabelled.max().item() * horizon)
    return low, high


class AtomWeights(NamedTuple):
    """A parameter of a layer whose outputs are logits over the atoms."""

    tensor: th.Tensor
    #: Along this axis it holds whole groups of atoms.
    axis: int
    is_bias: bool


class Support(nn.Module):
    """``n_atoms`` evenly spaced returns. The two ends are saved with the weights, which mean nothing without them."""

    ends: th.Tensor
    atoms: th.Tensor

    def __init__(self, n_atoms: int) -> None:
        super().__init__()
        self.register_buffer("ends", th.zeros(2))
        self.register_buffer("atoms", th.linspace(-1, 1, n_atoms), persistent=False)
        self.register_load_state_dict_post_hook(Support._lay_atoms)

    def _lay_atoms(self, _: object = None) -> None:
        low, high = self.ends.tolist()
        low, high = (low, high) if low < high else (-1, 1)
        self.atoms.copy_(th.linspace(low, high, len(self.atoms), dtype=self.atoms.dtype))

    def fit(self, low: float, high: float, v_min: float | None, v_max: float | None, heads: Iterable[AtomWeights]) -> None:
        """Move the ends to the range of returns [low, high], if they are far from it. ``v_min`` and ``v_max`` fix an end."""
        width = high - low
        low, high = low if v_min is None else v_min, high if v_max is None else v_max
        if low >= high and v_min is None and v_max is None:
            if self.ends[0] < self.ends[1]:
                return
            low, high = -_NEXT_TO_NOTHING, _NEXT_TO_NOTHING
        elif low >= high:
            low, high = (high - (width or 1), high) if v_min is None else (low, low + (width or 1))
        old_low, old_high = self.ends.tolist()
        width = old_high - old_low
        outgrown = max(old_low - low, high - old_high) > _GROW_AT * width
        stale = any(
            end is not None and not np.isclose(end, old, 1e-6, 0) for end, old in ((v_min, old_low), (v_max, old_high))
        )
        if outgrown or stale or high - low < (1 - _SHRINK_AT) * width:
            self.move(low, high, heads)

    @th.no_grad()
    def start_hopeful(self, heads: Iterable[AtomWeights]) -> None:
        """Make untrained output layers predict about 0, as a scalar network does, if the middle of the atoms is below that.

        Even logits would make all that is untried look worse than what is known, and a greedy policy would keep away from it.
        """
        if self.ends.sum() < 0:
            n_atoms_away = (self.atoms.abs() - self.atoms.abs().min()) / (self.atoms[1] - self.atoms[0])
            for tensor in (head.tensor for head in heads if head.is_bias):
                tensor.view(-1, len(self.atoms)).sub_((_LOGIT_PER_ATOM * n_atoms_away).clamp(max=_LARGEST_DROP))

    @th.no_grad()
    def move(self, low: float, high: float, heads: Iterable[AtomWeights]) -> None:
        """Move the ends, and rewrite the output layers so that they predict about the same returns as before.

        Each new atom takes the mean logit of the old ones around its place. Beyond the old ends the logits fall away.
        """
        old_low, old_high = self.ends.tolist()
        self.ends.copy_(th.tensor([low, high], dtype=self.ends.dtype))
        self._lay_atoms()
        if old_low == old_high:
            return
        last = len(self.atoms) - 1
        wanted = (self.atoms - old_low) * (last / (old_high - old_low))
        position, spacing = wanted.clamp(0, last), max((high - low) / (old_high - old_low), 1)
        mix = (1 - (position[:, None] - th.arange(last + 1, device=position.device)).abs() / spacing).clamp(min=0)
        mix /= mix.sum(1, keepdim=True)
        falloff = -(1 - (wanted - position).abs() / spacing).clamp(min=1e-4).log()
        for tensor, axis, is_bias in heads:
            rows = tensor.unflatten(axis, (-1, last + 1)).movedim(axis % tensor.dim() + 1, -1)
            rows.copy_(rows @ mix.T - falloff * is_bias)


class ValueUnit(nn.Module):
    """The unit in which a network gives values and its loss counts errors, so that the rewards' own unit doesn't matter.

    It follows the range of the returns, and the output layers are rescaled so that their values stay as they were, as in
    PopArt (arXiv 1602.07714).
    """

    size: th.Tensor
    is_fitted: th.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("size", th.tensor(1.0))
        self.register_buffer("is_fitted", th.tensor(False))

    @th.no_grad()
    def fit(self, low: float, high: float, heads: Iterable[AtomWeights]) -> None:
        """Follow the range of returns [low, high], if it has changed by enough."""
        old, new = self.size.item(), _UNIT_SHARE * (high - low)
        if new <= 0 or (self.is_fitted and abs(new - old) < _SHRINK_AT * old):
            return
        for head in heads if self.is_fitted else ():
            head.tensor.mul_(old / new)
        self.size.fill_(new)
        self.is_fitted.fill_(True)
