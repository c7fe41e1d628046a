"""What A3C and REINFORCE share: their policies, settings and log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch as th
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common import policies
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_extra.base.algorithm import ExtraAlgorithm
from sb3_extra.base.policy_runner import PolicyRunner
from sb3_extra.common.settings import FIXED, Settings, integer, number
from sb3_extra.fast.runtime import wants_a_gpu
from sb3_extra.nets import actor_critic

_DERIVE = "Derive yours from sb3_extra.nets.actor_critic.ActorCriticPolicy."
_POLICIES: dict[str, type[policies.BasePolicy]] = {
    "MlpPolicy": actor_critic.ActorCriticPolicy,
    "CnnPolicy": actor_critic.ActorCriticCnnPolicy,
    "MultiInputPolicy": actor_critic.MultiInputActorCriticPolicy,
    "MlpLstmPolicy": actor_critic.ActorCriticLstmPolicy,
    "CnnLstmPolicy": actor_critic.ActorCriticCnnLstmPolicy,
    "MultiInputLstmPolicy": actor_critic.MultiInputActorCriticLstmPolicy,
    "StateDependentStdPolicy": actor_critic.StateDependentStdPolicy,
}
#: The arguments that both algorithms hand to SB3's constructor as they are.
_SB3_ARGUMENTS = (
    *("policy", "env", "learning_rate", "gamma", "ent_coef", "vf_coef", "max_grad_norm", "use_sde", "sde_sample_freq"),
    *("stats_window_size", "tensorboard_log", "verbose", "seed", "device", "action_masks", "image_size", "opponent"),
)


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(Settings):
    ent_coef: Annotated[float, number()]
    vf_coef: Annotated[float, number(0)]
    max_grad_norm: Annotated[float | None, number(0, above=True)]
    normalize_advantage: bool | Literal["running"]
    use_sde: Annotated[bool, FIXED]
    sde_sample_freq: Annotated[int, integer(-1)]
    normalize_observations: Annotated[bool | Literal["standard", "recent", "range", "all"], FIXED]
    normalize_returns: Annotated[bool, FIXED]
    normalize_actions: Annotated[bool, FIXED]
    cost_limit: float | None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cost_limit is not None:
            raise ValueError("A3C and REINFORCE can't keep to a `cost_limit`. Use SDAC, or Rainbow for discrete actions.")
        if self.normalize_actions and self.use_sde:
            raise ValueError("`normalize_actions` doesn't go with `use_sde`. Use gSDE's own `squash_output` policy setting.")


class PolicyGradientAlgorithm(ExtraAlgorithm, OnPolicyAlgorithm):  # type: ignore[misc]
    policy_aliases: ClassVar[dict[str, type[policies.BasePolicy]]] = dict(_POLICIES)
    policy: policies.ActorCriticPolicy
    settings: PolicyGradientSettings

    def __init__(self, arguments: Mapping[str, Any], n_steps: int, gae_lambda: float) -> None:
        """:param arguments: Those of the subclass's constructor, by name."""
        self._chooses_device = arguments["device"] == "auto"
        given = {name: arguments[name] for name in _SB3_ARGUMENTS}
        super().__init__(**given, n_steps=n_steps, gae_lambda=gae_lambda, _init_setup_model=False)
        self._give(dict(arguments, policy_kwargs=arguments["policy_kwargs"] or {}))

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        # A user's class may reach past the scaling, to the layers themselves, so it gets none unasked.
        scales = self.policy_class in _POLICIES.values()
        return dict.fromkeys(actor_critic.NORMALIZATIONS, scales) | {"normalize_actions": scales and not given["use_sde"]}

    def _check_settings(self) -> None:
        super()._check_settings()
        if not issubclass(self.policy_class, policies.ActorCriticPolicy):
            raise ValueError(f"`policy` must be a name or a subclass of ActorCriticPolicy, not {self.policy_class!r}.")
        if issubclass(self.policy_class, RecurrentActorCriticPolicy):
            raise ValueError('sb3-contrib\'s recurrent policies fit RecurrentPPO alone. Pass a name, such as "MlpLstmPolicy".')
        if issubclass(self.policy_class, actor_critic.ActorCriticPolicy):
            return
        if np.any(getattr(self.action_space, "start", 0)):
            raise ValueError(f"SB3's policies ignore the `start` of {self.action_space}. {_DERIVE}")
        if self.adapter.uses_masks:
            raise ValueError(f"SB3's policies can't obey the action masks. {_DERIVE} Or pass `action_masks=False`.")
        for name in self._scalings():
            raise ValueError(f"SB3's policies can't follow `{name}`. {_DERIVE}")

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        if "shortcuts" in names:
            self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._runner = PolicyRunner(self.policy, self.settings.shortcuts)
        if isinstance(self.policy, actor_critic.ActorCriticPolicy):
            self.policy.use_shortcuts(self.settings.shortcuts)

    def _on_new_env(self) -> None:
        self._check_settings()

    def _setup_model(self) -> None:
        """As in SB3, without its rollout buffer of a fixed length."""
        self._resolve_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **self._policy_settings())
        if self._chooses_device and not wants_a_gpu(policy, self.n_envs):
            self.device = th.device("cpu")
        self.policy = policy.to(self.device)  # type: ignore[assignment]
        self._forget_recordings()

    def _scalings(self) -> dict[str, Any]:
        """The ``normalize_`` settings that are on."""
        return {name: value for name in actor_critic.NORMALIZATIONS if (value := getattr(self.settings, name))}

    def _policy_settings(self) -> dict[str, Any]:
        return {"use_sde": self.use_sde, **self._scalings(), **self._policy_arguments()}

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self._runner.policy is not self.policy:
            self._forget_recordings()
        return super()._setup_learn(*args, **kwargs)

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        if masks is None or not isinstance(self.policy, actor_critic.ActorCriticPolicy):
            return super()._predict(observation, state, episode_start, deterministic, masks)
        return self.policy.predict(observation, state, episode_start, deterministic, masks)

    def _on_load(self, changed: Mapping[str, Any]) -> None:
        super()._on_load(changed)
        for name in changed.keys() & self._scalings().keys():
            if not getattr(self.policy, name):
                raise ValueError(f"The saved weights were trained without `{name}`, and it would ruin them. Leave it out.")

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_runner", "_chooses_device"]

    def _record_losses(self, policy_loss: float, value_loss: float | None, entropy: float) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/policy_loss", policy_loss)
        self.logger.record("train/entropy_loss", -entropy)
        if value_loss is not None:
            self.logger.record("train/value_loss", value_loss)
        if hasattr(self.policy, "log_std"):
            self.logger.record("train/std", self.policy.log_std.detach().exp().mean().item())
