"""A policy's memory: an LSTM between its extractor and its heads. T counts steps, and S counts sequences."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_extra.common.checks import check_int
from sb3_extra.envs.dict_obs import by_key, map_obs

# At first the units forget at rates that are spread from one step to this many.
_LONGEST_RECALL = 100


class Sequences(NamedTuple):
    """What a network with memory takes in place of a batch of observations. The parts are tensors, or arrays that become so.

    :param observations: (T, S, ...). Each column is a stretch of one episode. A short one is padded at its end.
    :param state: (S, ``state_size``), the memory before each column's first observation. Zeros begin an episode.
    :param rows: (batch,), the steps that make up the batch, each as t * S + s. None takes them all. No row depends on a
        later step, so padding reaches nothing.
    """

    observations: Any
    state: Any
    rows: Any = None

    @classmethod
    def step(cls, obs: Any, state: Any) -> "Sequences":
        """One step of S environments."""
        return cls(map_obs(lambda part: part[None], obs), state)

    @classmethod
    def pad(cls, obs: Any, columns: list[np.ndarray], state: np.ndarray) -> "Sequences":
        """Lay out a batch of observations, so that the network's rows come in the order of that batch.

        :param columns: For each sequence, the rows of ``obs`` that it goes through. Each row is in one of them.
        """
        index = np.empty((max(map(len, columns)), len(columns)), np.int64)
        rows = np.empty(sum(map(len, columns)), np.int64)
        for s, column in enumerate(columns):
            index[:, s] = np.resize(column, len(index))  # Real observations, for the sake of BatchNorm's statistics.
            rows[column] = np.arange(len(column)) * len(columns) + s
        return cls(map_obs(lambda part: part[index], obs), state, rows)


class Memory(nn.LSTM):
    """Adds what it recalls to an extractor's features. The heads get both, so the present needs no detour through it."""

    def __init__(self, features_dim: int, hidden_size: int) -> None:
        check_int("lstm_hidden_size", hidden_size, 1)
        super().__init__(features_dim, hidden_size)
        self.output_dim, self.state_size = features_dim + hidden_size, 2 * hidden_size

    @th.no_grad()
    def reset_parameters(self) -> None:
        """With torch's own start, a cue has faded within a few steps, and no gradient leads back to it."""
        from_input, from_state, bias, second_bias = self.parameters()
        from_input.normal_(std=self.input_size**-0.5)
        from_state.normal_(std=0.5 * self.hidden_size**-0.5)
        keep = th.linspace(-1, math.log(_LONGEST_RECALL), self.hidden_size)
        bias.copy_(th.cat([-keep / 2, keep, th.zeros(2 * self.hidden_size)]))  # The input and forget gates come first.
        second_bias.zero_()

    def forward(self, sequences: Sequences, extract: Callable[[Any], th.Tensor]) -> tuple[th.Tensor, th.Tensor]:  # type: ignore[override]
        """The features of the rows, (batch, ``output_dim``), and the state after step T.

        :param extract: From a batch of observations to its features: the preprocessing and the extractor.
        """
        n_steps = next(iter(by_key(sequences.observations).values())).shape[0]
        features = extract(map_obs(lambda part: part.flatten(0, 1), sequences.observations))
        hidden, cell = sequences.state.chunk(2, 1)
        if n_steps == 1:  # The kernel for whole sequences takes longer to start than one step takes.
            hidden, cell = th.lstm_cell(features, (hidden, cell), *self.parameters())
            recalled = hidden
        else:
            start = hidden[None].contiguous(), cell[None].contiguous()
            outputs, last = super().forward(features.unflatten(0, (n_steps, -1)), start)
            recalled, hidden, cell = outputs.flatten(0, 1), last[0][0], last[1][0]
        both = th.cat([features, recalled], 1)
        return both if sequences.rows is None else both.index_select(0, sequences.rows), th.cat([hidden, cell], 1)

    def blank(self, n_envs: int) -> np.ndarray:
        return np.zeros((n_envs, self.state_size), np.float32)

    def read_state(self, state: Any, episode_start: Any, n_envs: int) -> np.ndarray:
        """The state for :class:`Sequences`, from the two arguments of ``predict``."""
        if state is None:
            return self.blank(n_envs)
        if [np.shape(part) for part in state] != [(1, n_envs, self.hidden_size)] * 2:
            raise ValueError(
                f"`state` must be None or what `predict` last returned for these {n_envs} observation(s): two arrays of "
                f"shape {(1, n_envs, self.hidden_size)}. Got shapes {[np.shape(part) for part in state]}."
            )
        joined = np.concatenate(state, axis=2, dtype=np.float32)[0]
        if episode_start is not None:
            joined[np.broadcast_to(np.ravel(episode_start).astype(bool), n_envs)] = 0
        return joined

    @staticmethod
    def public_state(state: th.Tensor) -> tuple[np.ndarray, ...]:
        """What ``predict`` returns, in sb3-contrib's form: the hidden and cell states, each (1, n_envs, hidden size)."""
        return tuple(part.copy() for part in np.split(state.cpu().numpy()[None], 2, axis=2))
