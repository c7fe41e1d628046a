"""What A3C and REINFORCE share: settings, acting, and the terms of the policy-gradient loss."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import policies
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_extra.common.base.algorithm import ExtraAlgorithm, copy_settings
from sb3_extra.common.checks import check_flag, check_int, check_number
from sb3_extra.common.envs.dict_obs import map_obs
from sb3_extra.common.nets import actor_critic
from sb3_extra.common.nets.action_heads import ActionMap

ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def cut_off_obs(info: dict[str, Any]) -> Any:
    """The last observation of an episode that a time limit ended, as a batch of one. None after a termination."""
    if not info.get("TimeLimit.truncated") or info.get("terminal_observation") is None:
        return None
    return map_obs(lambda part: np.asarray(part)[None], info["terminal_observation"])


def standardize(advantages: np.ndarray) -> np.ndarray:
    """As in SB3's A2C, except that a single advantage stays as it is and doesn't become NaN."""
    return advantages if advantages.size < 2 else (advantages - advantages.mean()) / (advantages.std(ddof=1) + 1e-8)


def check_gradient(norm: float) -> None:
    if not math.isfinite(norm):
        raise ValueError(
            "The gradient is NaN or infinite, and was not applied. Lower `learning_rate`, or scale the observations and "
            "rewards with VecNormalize."
        )


class PolicyRunner:
    """Runs any ``ActorCriticPolicy``, ours or SB3's, on NumPy batches. Make a new one if its tensors are replaced."""

    def __init__(self, policy: policies.ActorCriticPolicy, n_envs: int, sde_sample_freq: int = -1) -> None:
        self.policy, self.n_envs, self.sde_sample_freq, self.device = policy, n_envs, sde_sample_freq, policy.device
        self.action_map = ActionMap(policy.action_space, policy.squash_output).to(self.device)

    def tensor(self, values: Any) -> Any:
        return map_obs(lambda part: th.from_numpy(part).to(self.device), values)

    def act(self, obs: Any, step: int) -> tuple[np.ndarray, np.ndarray]:
        """Sample raw actions, and give them with what the environment takes. ``step`` counts from the rollout's start."""
        with th.no_grad():
            if self.policy.use_sde and (step == 0 or (self.sde_sample_freq > 0 and step % self.sde_sample_freq == 0)):
                self.policy.reset_noise(self.n_envs)
            raw = self.policy._predict(self.tensor(obs))
            # A copy, because an environment may change its action in place.
            return raw.cpu().numpy().copy(), self.action_map.forward(raw).cpu().numpy()

    def values(self, obs: Any) -> np.ndarray:
        with th.no_grad():
            return self.policy.predict_values(self.tensor(obs)).flatten().cpu().numpy()

    def evaluate(self, obs: Any, raw_actions: np.ndarray) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Values, log-probabilities and entropies, with gradients, each of shape (batch,)."""
        values, log_probs, entropies = self.policy.evaluate_actions(self.tensor(obs), self.tensor(raw_actions))
        return values.flatten(), log_probs, -log_probs if entropies is None else entropies


class PolicyGradientAlgorithm(ExtraAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    policy_aliases: ClassVar[dict[str, type[policies.BasePolicy]]] = {
        "MlpPolicy": actor_critic.ActorCriticPolicy,
        "CnnPolicy": actor_critic.ActorCriticCnnPolicy,
        "MultiInputPolicy": actor_critic.MultiInputActorCriticPolicy,
        "StateDependentStdPolicy": actor_critic.StateDependentStdPolicy,
    }
    policy: policies.ActorCriticPolicy
    normalize_advantage: bool

    def _check_settings(self) -> None:
        super()._check_settings()
        check_number("ent_coef", self.ent_coef)
        check_number("vf_coef", self.vf_coef, 0)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, 0, above=True)
        check_flag("normalize_advantage", self.normalize_advantage)
        check_int("sde_sample_freq", self.sde_sample_freq, -1)
        if not issubclass(self.policy_class, policies.ActorCriticPolicy):
            raise ValueError(f"`policy` must be a name or a subclass of ActorCriticPolicy, not {self.policy_class!r}.")
        if np.any(getattr(self.action_space, "start", 0)) and not issubclass(
            self.policy_class, actor_critic.ActorCriticPolicy
        ):
            raise ValueError(
                f"SB3's policies ignore the `start` of {self.action_space}. "
                "Derive yours from sb3_extra.common.nets.actor_critic.ActorCriticPolicy."
            )

    def _setup_model(self) -> None:
        """As in SB3, without its rollout buffer of a fixed length."""
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self._policy_settings())
        self.policy = policy.to(self.device)  # type: ignore[assignment]

    def _policy_settings(self) -> dict[str, Any]:
        return {"use_sde": self.use_sde, **copy_settings(self.policy_kwargs)}

    def _record_losses(self, policy_loss: float, value_loss: float | None, entropy: float) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/policy_loss", policy_loss)
        self.logger.record("train/entropy_loss", -entropy)
        if value_loss is not None:
            self.logger.record("train/value_loss", value_loss)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.detach().exp().mean().item())
