"""The Monte Carlo policy gradient of whole episodes (Williams, 1992)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.utils import explained_variance

from sb3_extra.base.policy_runner import PolicyRunner, chunks
from sb3_extra.envs.dict_obs import join_obs, take_rows
from sb3_extra.nets.memory import Sequences
from sb3_extra.reinforce.episodes import Episode
from sb3_extra.reinforce.settings import ReinforceSettings
from sb3_extra.rl.policy_gradient import AdvantageNormalizer, Targets
from sb3_extra.rl.returns import discounted_sums

_CHUNK = 128


class Gradient(NamedTuple):
    """
    :param flat: For all the trained parameters.
    :param losses: The policy loss, the value loss and the entropy, as means over the steps.
    :param explained_variance: Of the returns, by the baseline.
    """

    flat: th.Tensor
    losses: list[float]
    explained_variance: float


def discounted_returns(rewards: np.ndarray, gamma: float, last_value: float = 0.0) -> np.ndarray:
    """G[t] = r[t] + gamma * G[t + 1], where ``last_value`` stands for all that follows the last step."""
    return discounted_sums(np.append(rewards, last_value), np.full(len(rewards) + 1, gamma))[:-1]


def mean_of_others(returns: list[np.ndarray]) -> list[np.ndarray]:
    """For each step of each episode, the mean return at that step of the other episodes that got so far, or 0."""
    totals, counts = np.zeros((2, max(map(len, returns))))
    for values in returns:
        totals[: len(values)] += values
        counts[: len(values)] += 1
    return [(totals[: len(values)] - values) / np.maximum(counts[: len(values)] - 1, 1) for values in returns]


def passes(runner: PolicyRunner, obs: Any, lengths: list[int], separately: bool) -> Iterator[tuple[Any, np.ndarray, int]]:
    """The policy's input for each pass over some episodes, the rows of ``obs`` in it, and how many of those aren't padding."""
    ends = np.cumsum(lengths)
    if runner.can_take_chunks:
        yield from ((take_rows(obs, rows), rows, count) for rows, count in chunks(ends[-1], _CHUNK))
        return
    columns = np.split(np.arange(ends[-1]), ends[:-1])
    for group in [[column] for column in columns] if separately else [columns]:
        rows, state = np.concatenate(group), runner.blank_state(len(group))
        inputs = take_rows(obs, slice(rows[0], rows[-1] + 1))
        yield inputs if state is None else Sequences.pad(inputs, [part - rows[0] for part in group], state), rows, len(rows)


def _values(runner: PolicyRunner, episodes: list[Episode], separately: bool) -> list[np.ndarray]:
    """For each episode, the value before each step and after the last."""
    seen = join_obs([part for episode in episodes for part in (episode.observations, episode.cut_off_obs) if part is not None])
    lengths = [len(episode) + (episode.cut_off_obs is not None) for episode in episodes]
    values = [runner.values(inputs, runner.can_take_chunks)[:n] for inputs, _, n in passes(runner, seen, lengths, separately)]
    parts = np.split(np.concatenate(values), np.cumsum(lengths)[:-1])
    return [np.append(part, 0.0)[: len(episode) + 1] for part, episode in zip(parts, episodes, strict=True)]


def policy_gradient(
    runner: PolicyRunner, episodes: list[Episode], settings: ReinforceSettings, normalize: AdvantageNormalizer
) -> Gradient:
    """The gradient of the loss with the advantages G - b, summed over the steps and divided by the number of episodes."""
    lengths, unit, is_learned = [len(episode) for episode in episodes], runner.return_unit(), settings.baseline == "value"
    values = _values(runner, episodes, settings.backward_separately) if is_learned else [np.zeros(n + 1) for n in lengths]
    by_episode = [discounted_returns(e.rewards, settings.gamma, part[-1]) for e, part in zip(episodes, values, strict=True)]
    returns = np.concatenate(by_episode)
    baselines = np.concatenate(mean_of_others(by_episode) if settings.baseline == "mean" else [part[:-1] for part in values])
    advantages = normalize(returns - baselines, settings.normalize_advantage, unit)
    weights = np.repeat([1 / len(episodes) / (n if settings.episode_weighting == "equal" else 1) for n in lengths], lengths)

    obs, actions = join_obs([episode.observations for episode in episodes]), join_obs([e.actions for e in episodes])
    masks = None if episodes[0].masks is None else join_obs([episode.masks for episode in episodes])
    coefficients = settings.ent_coef, settings.vf_coef if is_learned else None, unit
    total: Any = 0
    terms: Any = 0
    for inputs, rows, count in passes(runner, obs, lengths, settings.backward_separately):
        targets = Targets.of(advantages[rows], returns[rows], weights[rows], *coefficients)
        targets.weights[count:] = 0
        found = runner.gradient(inputs, actions[rows], None if masks is None else masks[rows], targets, runner.can_take_chunks)
        total, terms = total + found[0], terms + found[1]
    return Gradient(total, (terms / len(returns)).tolist(), explained_variance(baselines, returns))
