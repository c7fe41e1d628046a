"""DQN with other defaults. Every preset takes all of DQN's arguments."""

import inspect
from collections.abc import Callable
from typing import Any

from sb3_extra.dqn.dqn import DQN


def _init_with(**defaults: Any) -> Callable[..., None]:
    """``DQN.__init__`` with other defaults, which ``help`` and ``inspect.signature`` show."""
    signature = inspect.signature(DQN.__init__)
    parameters = [part.replace(default=defaults.get(name, part.default)) for name, part in signature.parameters.items()]

    def __init__(*args: Any, **kwargs: Any) -> None:
        DQN.__init__(*args, **{name: value for name, value in defaults.items() if name not in names[: len(args)]} | kwargs)

    names = list(signature.parameters)
    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return __init__


# SB3's defaults suit ten million Atari frames. These suit tasks that are learned in minutes.
_QUICK: dict[str, Any] = {
    "learning_rate": 2e-3,
    "buffer_size": 200_000,
    "learning_starts": 500,
    "batch_size": 64,
    "gamma": 0.995,
    "train_freq": 32,
    "gradient_steps": None,
    "n_steps": None,
    "tau": 0.4,
    "target_update_interval": 32,
    "exploration_fraction": 0.03,
    "burst_rate": 0.05,
    "normalize_observations": "standard",
}


class DoubleDQN(DQN):
    """:class:`DQN` with ``double_q``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(**_QUICK, double_q=True)


class DuelingDQN(DQN):
    """:class:`DQN` with ``dueling``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(**_QUICK, dueling=True)


class DuelingDoubleDQN(DQN):
    """:class:`DQN` with ``dueling`` and ``double_q``, and defaults for quick learning."""

    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(**_QUICK, dueling=True, double_q=True)


class Rainbow(DQN):
    """Double, dueling, prioritized, n-step and categorical DQN (arXiv 1710.02298), with nothing to tune.

    It explores by bursts. The paper's weight noise is ``noisy=True``, and docs/results.md shows why that is off.
    """

    _default_prioritized_replay = True
    _default_n_steps, _default_width = 10, 128
    __init__ = _init_with(
        **_QUICK,
        double_q=True,
        dueling=True,
        distribution="categorical",
        exploration_initial_eps=0.5,
        exploration_final_eps=0.0,
    )
