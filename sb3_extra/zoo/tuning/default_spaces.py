"""The search space of each algorithm.

A space holds the few settings that move results most, since 50 trials can't explore more. It leaves out the switches
that define an algorithm, and settings that have no effect in the config at hand. Every point in it is a valid config.
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from rl_zoo3.utils import ALGOS
from stable_baselines3 import HerReplayBuffer

from sb3_extra.zoo.config.settings import parameters


def _log(low: float, high: float) -> dict[str, Any]:
    return {"low": low, "high": high, "log": True}


_GAMMA = [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
_LAMBDA = [0.8, 0.9, 0.95, 1.0]
_N_STEP_RETURNS = [1, 3, 5, 10]
_OFF_POLICY = {
    "learning_rate": _log(1e-4, 3e-3),
    "gamma": _GAMMA,
    "batch_size": [64, 128, 256],
    "n_steps": _N_STEP_RETURNS,
    "policy_kwargs.net_arch": [[64, 64], [128, 128], [256, 256]],
}
_ACTOR_CRITIC = _OFF_POLICY | {"tau": _log(2e-3, 5e-2)}
_SDAC = _ACTOR_CRITIC | {
    "learning_rate": _log(3e-4, 6e-3),
    "tau": _log(5e-3, 0.2),
    "n_bins": [11, 16, 31, 51],
    "entropy_floor": [[0.25, 0.0], [0.5, 0.0], [1.0, 0.0]],
}
_VALUES = _OFF_POLICY | {"batch_size": [32, 64, 128], "tau": _log(0.02, 1.0), "target_update_interval": _log(10, 10_000)}
_DQN = _VALUES | {"exploration_fraction": _log(0.02, 0.5), "exploration_final_eps": _log(0.005, 0.15)}
_PRESET = _VALUES | {"learning_rate": _log(2e-4, 5e-3), "burst_rate": [0.0, 0.01, 0.04, 0.2]}
_ON_POLICY = {
    "learning_rate": _log(1e-4, 1e-2),
    "gamma": _GAMMA,
    "ent_coef": [0.0, 0.001, 0.01, 0.05],
    "policy_kwargs.net_arch": [[32, 32], [64, 64], [128, 128]],
    "policy_kwargs.activation_fn": ["tanh", "relu"],
}
_A2C = _ON_POLICY | {"n_steps": [5, 16, 32, 64], "gae_lambda": _LAMBDA}
_PPO = _ON_POLICY | {
    "learning_rate": _log(3e-5, 3e-3),
    "n_steps": [32, 128, 512, 2048],
    "n_epochs": [4, 10, 20],
    "gae_lambda": _LAMBDA,
    "clip_range": [0.1, 0.2, 0.3],
}
_SPACES: dict[str, dict[str, Any]] = {
    "sdac": _SDAC,
    **dict.fromkeys(["extra_dqn", "dqn", "qrdqn"], _DQN),
    **dict.fromkeys(["double_dqn", "dueling_dqn", "dueling_double_dqn", "rainbow"], _PRESET),
    "reinforce": _ON_POLICY | {"learning_rate": _log(3e-4, 3e-2), "n_episodes": [1, 2, 4, 8, 16]},
    **dict.fromkeys(["a3c", "a2c"], _A2C),
    **dict.fromkeys(["ppo", "ppo_lstm"], _PPO),
    "trpo": _PPO | {"target_kl": _log(2e-3, 5e-2)},
    **dict.fromkeys(["sac", "tqc", "td3", "ddpg", "crossq"], _ACTOR_CRITIC),
    "ars": {"learning_rate": _log(2e-3, 0.1), "delta_std": _log(0.01, 0.3)},
}


def default_space(algo: str, values: Mapping[str, Any], action_space: spaces.Space | None) -> dict[str, Any]:
    """:param values: The settings of the starting config, with its model's defaults."""
    unused = set()
    if not isinstance(action_space, spaces.Box | None):
        unused.add("n_bins")
    if values.get("replay_buffer_class") is HerReplayBuffer or values.get("optimize_memory_usage"):
        unused.add("n_steps")
    if values.get("update") != "published":
        unused.add("entropy_floor")
    if "target_update_interval" in _SPACES.get(algo, {}):
        # Both set how fast the target moves, so search the one that the config relies on.
        unused.add("tau" if values.get("tau") == 1 else "target_update_interval")
    if values.get("noisy"):
        unused |= {"exploration_fraction", "exploration_final_eps"}
    if str(values.get("policy")).startswith("Cnn"):
        unused |= {"policy_kwargs.net_arch", "policy_kwargs.activation_fn"}
    accepted = parameters(ALGOS[algo])
    space = _SPACES.get(algo, {})
    return {name: spec for name, spec in space.items() if name not in unused and name.partition(".")[0] in accepted}
