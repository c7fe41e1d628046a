"""What A3C and REINFORCE share: their policies, settings and log."""

from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import policies
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_extra.common.base.algorithm import ExtraAlgorithm, copy_settings
from sb3_extra.common.base.policy_runner import PolicyRunner
from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.fast.runtime import wants_threads
from sb3_extra.common.nets import actor_critic

_DERIVE = "Derive yours from sb3_extra.common.nets.actor_critic.ActorCriticPolicy."


class PolicyGradientAlgorithm(ExtraAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    policy_aliases: ClassVar[dict[str, type[policies.BasePolicy]]] = {
        "MlpPolicy": actor_critic.ActorCriticPolicy,
        "CnnPolicy": actor_critic.ActorCriticCnnPolicy,
        "MultiInputPolicy": actor_critic.MultiInputActorCriticPolicy,
        "MlpLstmPolicy": actor_critic.ActorCriticLstmPolicy,
        "CnnLstmPolicy": actor_critic.ActorCriticCnnLstmPolicy,
        "MultiInputLstmPolicy": actor_critic.MultiInputActorCriticLstmPolicy,
        "StateDependentStdPolicy": actor_critic.StateDependentStdPolicy,
    }
    policy: policies.ActorCriticPolicy
    normalize_advantage: bool | str
    normalize_observations: bool | None
    normalize_returns: bool | None
    normalize_actions: bool | None
    shortcuts: bool

    def __init__(self, *args: Any, device: th.device | str = "auto", **kwargs: Any) -> None:
        self._chooses_device = device == "auto"
        super().__init__(*args, device=device, **kwargs)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_number("ent_coef", self.ent_coef)
        check_number("vf_coef", self.vf_coef, 0)
        if self.max_grad_norm is not None:
            check_number("max_grad_norm", self.max_grad_norm, 0, above=True)
        check_choice("normalize_advantage", self.normalize_advantage, ("running", True, False))
        check_int("sde_sample_freq", self.sde_sample_freq, -1)
        check_flag("shortcuts", self.shortcuts)
        for name in actor_critic.NORMALIZATIONS:
            check_choice(name, getattr(self, name), (None, True, False))
        if self.normalize_actions and self.use_sde:
            raise ValueError("`normalize_actions` doesn't go with `use_sde`. Use gSDE's own `squash_output` policy setting.")
        if self.action_masks is not None and isinstance(self.action_space, spaces.Box):
            raise ValueError(f"`action_masks` needs discrete actions, not {self.action_space}.")
        self._check_policy_class()

    def _check_policy_class(self) -> None:
        if not issubclass(self.policy_class, policies.ActorCriticPolicy):
            raise ValueError(f"`policy` must be a name or a subclass of ActorCriticPolicy, not {self.policy_class!r}.")
        if issubclass(self.policy_class, RecurrentActorCriticPolicy):
            raise ValueError('sb3-contrib\'s recurrent policies fit RecurrentPPO alone. Pass a name, such as "MlpLstmPolicy".')
        if issubclass(self.policy_class, actor_critic.ActorCriticPolicy):
            return
        if np.any(getattr(self.action_space, "start", 0)):
            raise ValueError(f"SB3's policies ignore the `start` of {self.action_space}. {_DERIVE}")
        for name in ("action_masks", *actor_critic.NORMALIZATIONS):
            if getattr(self, name):
                raise ValueError(f"SB3's policies can't follow `{name}`. {_DERIVE}")

    def _setup_model(self) -> None:
        """As in SB3, without its rollout buffer of a fixed length."""
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self._policy_settings())
        if self._chooses_device and not wants_threads(policy, self.n_envs):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)  # type: ignore[assignment]

    def _policy_settings(self) -> dict[str, Any]:
        # A user's class may reach past the scaling, to the layers themselves, so it gets none unasked.
        is_stock = self.policy_class.__module__ == actor_critic.__name__
        wanted = {name: getattr(self, name) for name in actor_critic.NORMALIZATIONS}
        scaling = {name: True for name, value in wanted.items() if value or (value is None and is_stock)}
        return {"use_sde": self.use_sde, **scaling, **copy_settings(self.policy_kwargs)}

    @cached_property
    def _runner(self) -> PolicyRunner:
        return PolicyRunner(self.policy, self.shortcuts)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("_runner", None)  # The policy or `shortcuts` may have been replaced.
        return super()._setup_learn(*args, **kwargs)

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        if masks is None or not isinstance(self.policy, actor_critic.ActorCriticPolicy):
            return super()._predict(observation, state, episode_start, deterministic, masks)
        return self.policy.predict(observation, state, episode_start, deterministic, masks)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_runner", "_chooses_device"]

    @classmethod
    def _upgrade(cls, data: dict[str, Any], tensors: dict[str, Any]) -> None:
        data.update(dict.fromkeys(actor_critic.NORMALIZATIONS, False))

    def _record_losses(self, policy_loss: float, value_loss: float | None, entropy: float) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/policy_loss", policy_loss)
        self.logger.record("train/entropy_loss", -entropy)
        if value_loss is not None:
            self.logger.record("train/value_loss", value_loss)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.detach().exp().mean().item())
