"""One DQN with a switch for each of its well-known improvements."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_parameters_by_name

from sb3_extra.buffers import Batch
from sb3_extra.common.parts import Part
from sb3_extra.common.settings import own_arguments
from sb3_extra.dqn.networks import Head, best_bins, outputs_of
from sb3_extra.dqn.policies import (
    CnnLstmPolicy,
    CnnPolicy,
    DQNPolicy,
    MlpLstmPolicy,
    MlpPolicy,
    MultiInputLstmPolicy,
    MultiInputPolicy,
    builds_our_network,
    our_policy,
)
from sb3_extra.dqn.settings import DQNSettings, epsilon_schedule, names_an_optimizer
from sb3_extra.dqn.update import LOWEST_LOG_POLICY, UpdateSettings, action_gaps, gap_penalties, update
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.images import ImageSize, has_channels_last, image_side
from sb3_extra.envs.masks import MaskSetting
from sb3_extra.exploration.counts import Counts
from sb3_extra.exploration.epsilon import epsilon_greedy
from sb3_extra.fast.descent import Descent, move_target
from sb3_extra.nets.predicting import to_batch
from sb3_extra.nets.recurrent import WithMemory
from sb3_extra.risk.distribution import DistributionalAlgorithm
from sb3_extra.rl.legal import among_legal
from sb3_extra.rl.returns import project
from sb3_extra.rl.shifts import Shift
from sb3_extra.training.learner import UpdateResult
from sb3_extra.training.settings import within_the_buffer

#: The defaults of the settings that have an effect only with a switch.
_WITH_SWITCH: dict[str, dict[str, Any]] = {
    "distribution": {"n_atoms": 32},
    "noisy": {"noisy_std": 0.25},
    "munchausen": {"munchausen_alpha": 0.9, "munchausen_tau": 0.03},
}
_MOVE_THE_RETURNS = {"v_min", "v_max", "munchausen", "munchausen_alpha", "munchausen_tau"}
_OWN_OPTIMIZER = "The policy has its own optimizer or decay. Set the decay there, and pass `weight_decay=0`."


class DQN(DistributionalAlgorithm):
    """With no switch set, this is SB3's DQN, with the same arguments, defaults and attributes. See docs/dqn.md.

    :param gradient_steps: None makes one update for every four transitions, with any number of environments, and the
        target then moves between those updates.
    :param max_grad_norm: Clip the gradient's norm. None doesn't.
    :param double_q: The online network picks the next action, and the target network values it.
    :param dueling: Q = V + A - mean(A).
    :param prioritized_replay: Replay transitions by their error, with exponents ``priority_alpha`` (0.5) and
        ``priority_beta`` (1). A lower ``priority_beta`` rises to 1 over the run.
    :param noisy: Explore by noise on the weights, which starts at ``noisy_std`` (0.25).
    :param distribution: Learn the return's distribution, over ``n_atoms`` (32) atoms or quantiles.
    :param v_min: The lowest categorical atom, in the task's units. None follows the returns seen.
    :param v_max: The highest, likewise.
    :param munchausen: Use the Munchausen target, with scale ``munchausen_alpha`` (0.9) and temperature
        ``munchausen_tau`` (0.03).
    :param loss: For a scalar value. None is "huber".
    :param exploration_decay: How epsilon falls.
    :param exploration_eval_eps: The epsilon of ``predict(deterministic=False)``. None is the training one.
    :param burst_rate: The chance per step of holding a random action for a few steps. It falls to 0 over the run.
    :param untried_bonus: While collecting, favour the actions that have been tried least in this very observation. It
        falls likewise.
    :param min_anneal_steps: Exploration and the priorities' exponent follow a run of at least so many steps, so that a
        short first ``learn`` doesn't use them up.
    :param cut_returns: End an n-step return before the first action that wasn't the greedy one when it was last replayed.
    :param advantage_learning: Lower an action's target by this share of its gap to the best action, which widens the gaps.
    :param layer_norm: Put a LayerNorm in each hidden layer.
    :param image_shift: With ``CnnPolicy``, move every other replayed image by up to so many cells.
    :param weight_decay: Each update takes this share, times the learning rate, from every weight, as AdamW does.
    :param max_grad_value: Clip each element of the gradient, before its norm.
    :param normalize_observations: True scales vectors, and byte images under 16 cells a side, by their mean and deviation,
        which are saved with the policy. "standard" leaves all images alone, and "range" scales by the extremes. "recent"
        follows the newest quarter of the run, and also subtracts a larger picture's background.
    :param normalize_returns: Learn a scalar value or quantiles in a unit that follows the range of the returns.
    :param sequence_length: With an LSTM policy, the steps of a replayed stretch (32). Half of them go into the batch.
    :param burn_in: The steps before a stretch that the LSTM runs through first (16).
    :param action_masks: Where the legal actions come from: "method", "info" or "observation". None obeys any mask that is
        seen, and False ignores them.
    :param image_size: The side, or (height, width), to which pictures are shrunk. None is 84 for large ones, and False
        leaves them.
    :param opponent: In a PettingZoo game, a model or a function from an observation to an action, in place of self-play.
    :param cvar: Train and act for the mean of this worst share of the returns from each state on. 1 is the mean.
    :param cost_limit: Learn the best return whose mean episode cost, the sum of ``info["cost"]``, is within this limit.
    :param compile: Run the whole update through ``torch.compile``.
    :param shortcuts: False calls every module and optimizer at every step, in place of replaying a recording of them.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
        "MlpLstmPolicy": MlpLstmPolicy,
        "CnnLstmPolicy": CnnLstmPolicy,
        "MultiInputLstmPolicy": MultiInputLstmPolicy,
    }
    default_timesteps = 200_000
    settings_class: ClassVar[type[DQNSettings]] = DQNSettings
    _steps_per_update = 4
    _pools_images = False
    settings: DQNSettings
    policy: DQNPolicy
    exploration_schedule: Schedule
    _counts: Counts | None = None

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int | None = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        dueling: bool = False,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        noisy: bool = False,
        noisy_std: float | None = None,
        distribution: Literal["categorical", "quantile"] | None = None,
        n_atoms: int | None = None,
        v_min: float | None = None,
        v_max: float | None = None,
        munchausen: bool = False,
        munchausen_alpha: float | None = None,
        munchausen_tau: float | None = None,
        loss: Literal["huber", "mse"] | None = None,
        exploration_decay: Literal["linear", "exponential"] = "linear",
        exploration_eval_eps: float | None = None,
        burst_rate: float = 0.0,
        untried_bonus: float = 0.0,
        min_anneal_steps: int = 0,
        cut_returns: bool = False,
        advantage_learning: float = 0.0,
        layer_norm: bool = False,
        image_shift: int = 0,
        weight_decay: float = 0.0,
        max_grad_value: float | None = None,
        normalize_observations: bool | Literal["standard", "recent", "range", "all"] = False,
        normalize_returns: bool = False,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        cvar: float = 1.0,
        cost_limit: float | None = None,
        compile: bool = False,
        shortcuts: bool = True,
    ) -> None:
        arguments = own_arguments(locals())
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sde_support=False,
            action_masks=action_masks,
            image_size=image_size,
            opponent=opponent,
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete, spaces.MultiDiscrete),
        )
        self._give(arguments)
        self.exploration_rate, self._n_calls = 0.0, 0
        if _init_setup_model:
            self._setup_model()

    def _default_width(self) -> int:
        """Of the hidden layers, unless ``net_arch`` is given."""
        return 64

    def _task_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults in which a preset differs."""
        return {"n_steps": 1, "loss": None if "distribution" in given else "huber"}

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super()._defaults(given) | self._task_defaults(given)
        for switch, values in _WITH_SWITCH.items():
            defaults |= values if given.get(switch) else {}
        return within_the_buffer(defaults, given, issubclass(self.policy_class, WithMemory))

    def _can_shift(self) -> bool:
        is_image = image_side(self.observation_space) > 0
        return is_image and issubclass(self.policy_class, CnnPolicy) and not issubclass(self.policy_class, WithMemory)

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.settings.image_shift and not self._can_shift():
            raise ValueError('`image_shift` needs one image to move, and "CnnPolicy" without an LSTM. Pass `image_shift=0`.')
        if self.settings.weight_decay and names_an_optimizer(self.policy_kwargs):
            raise ValueError(_OWN_OPTIMIZER)

    def _network_arguments(self) -> dict[str, Any]:
        names = "dueling", "noisy_std", "distribution", "n_atoms", "layer_norm", "normalize_observations", "normalize_returns"
        for name in self.policy_kwargs.keys() & {*names, "cvar"}:
            raise ValueError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        switched_on = {name: value for name, value in vars(self.settings).items() if name in names and value}
        if self.settings.normalize_returns and not builds_our_network(self.policy_class):
            raise ValueError("`normalize_returns` needs the stock Q-network, and this policy builds its own. Leave it out.")
        if issubclass(self.policy_class, DQNPolicy):
            return switched_on | {"default_width": self._default_width()}
        for name in [*switched_on, *["cost_limit"] * self._uses_costs]:
            raise ValueError(f"`{name}` needs a policy that derives from sb3_extra.dqn.MlpPolicy, not from SB3's.")
        return {}

    def _setup_model(self) -> None:
        self.policy_class = our_policy(self.policy_class)
        super()._setup_model()
        self.q_net, self.q_net_target = self.policy.q_net, self.policy.q_net_target
        self.batch_norm_stats = get_parameters_by_name(self.q_net, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self.q_net_target, ["running_"])
        if self.settings.weight_decay:
            optimizer = self.policy.optimizer
            if type(optimizer) is not th.optim.Adam or any(group["weight_decay"] for group in optimizer.param_groups):
                raise ValueError(_OWN_OPTIMIZER)
            for group in optimizer.param_groups:  # This makes Adam an AdamW.
                group.update(weight_decay=self.settings.weight_decay, decoupled_weight_decay=True)
        self.exploration_schedule = epsilon_schedule(self.settings)
        self._follow_settings()

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        if any(name.startswith("exploration_") for name in names - {"exploration_eval_eps"}):
            self.exploration_schedule = epsilon_schedule(self.settings)
        if names & _MOVE_THE_RETURNS:
            self._return_scale.updates_until_refit = 0
        self._follow_settings()

    def _follow_settings(self) -> None:
        settings = self.settings
        self.policy.cvar = settings.cvar
        self._counts = (self._counts or Counts.none(self._grid)) if settings.untried_bonus else None
        scale, temperature = settings.munchausen_alpha, settings.munchausen_tau
        self._head = Head(self._grid, self._support, settings.cvar)
        self._update_settings = UpdateSettings(
            self._head,
            self.policy.unit if settings.normalize_returns else None,
            settings.distribution or settings.loss,
            settings.gamma,
            settings.double_q,
            None if scale is None or temperature is None else (scale, temperature),
            settings.max_grad_norm,
            settings.max_grad_value,
            settings.cut_returns and settings.n_steps > 1,
            settings.advantage_learning,
            Shift(settings.image_shift, has_channels_last(self.observation_space)) if settings.image_shift else None,
        )

    def _parts(self) -> dict[str, Part]:
        return super()._parts() | ({} if self._counts is None else {"counts": self._counts})

    def _best_bins(self, bonus: np.ndarray | None) -> np.ndarray:
        choose = self._shortcuts.forward(best_bins, self.policy, self.policy.q_net, self._head, True)
        return choose(self._collector.network_input, self._collector.masks, bonus).cpu().numpy()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        warming_up = self.num_timesteps < learning_starts
        epsilon = 1.0 if warming_up else self.exploration_rate
        counts, bonus = self._counts, None
        if counts is not None:
            slots = counts.find(self._last_obs)
            bonus = counts.bonus(slots, self.settings.untried_bonus * self._annealing_remaining)
        choose = partial(epsilon_greedy, partial(self._best_bins, bonus), self._grid, n_envs, epsilon, self._collector.masks)
        if self.settings.burst_rate:
            self._holds.step(n_envs, self._grid.n_dims)
        bins = self._with_bursts(choose, warming_up)
        if counts is not None:
            counts.add(slots, bins)
        actions = self._grid.to_env(bins)
        return actions, actions

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """Each row of a batch draws its own epsilon."""
        if isinstance(self.policy, DQNPolicy):
            best, several, state = self.policy.predict_bins(observation, state, episode_start, deterministic, masks)
        else:
            obs, several = to_batch(self.policy, observation)
            legal = None if masks is None else th.as_tensor(masks, device=self.device)
            best = best_bins(self.policy, self.policy.q_net, self._head, False, obs, legal).cpu().numpy()
        if (epsilon := 0 if deterministic else self.settings.exploration_eval_eps) is None:
            epsilon = self.exploration_rate
        actions = self._grid.to_env(epsilon_greedy(lambda: best, self._grid, len(best), epsilon, masks))
        return actions if several else actions.squeeze(axis=0), state

    def _on_step(self) -> None:
        self._n_calls += 1
        settings = self.settings
        if settings.gradient_steps is not None and self._n_calls % max(settings.target_update_interval // self.n_envs, 1) == 0:
            self._move_target()
        self.exploration_rate = self.exploration_schedule(self._annealing_remaining)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _move_target(self) -> None:
        self._shortcuts.forward(move_target, self.policy.q_net, self.policy.q_net_target, self.settings.tau)()

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.policy.optimizer]

    def _has_ends_by_hand(self) -> bool:
        return (self.settings.v_min, self.settings.v_max) != (None, None)

    @property
    def _follows_returns(self) -> bool:
        return self._support is not None or self.settings.normalize_returns

    def _fit_support(self) -> None:
        settings = self.settings
        low, high = self._replay.return_range(settings.gamma)
        if (munchausen := self._update_settings.munchausen) is not None:
            # The bonus lowers the worse actions' values, and the entropy that it doesn't cancel raises all.
            scale, temperature = munchausen
            low += scale * LOWEST_LOG_POLICY
            high += (1 - scale) * temperature * math.log(self._grid.width) / max(1 - settings.gamma, 1e-3)
        weights = self.q_net.output_weights() + self.q_net_target.output_weights()
        if self._support is not None:
            # Where a log is imitated, what is untried is meant to look bad.
            is_logged = self._replay.is_offline or self._replay.demonstrations is not None
            starts_hopeful = not is_logged and not self._support.ends.any()
            self._support.fit(low, high, settings.v_min, settings.v_max, weights)
            if starts_hopeful:
                self._support.start_hopeful(weights)
        if self.policy.unit is not None:
            self.policy.unit.fit(low, high, weights)

    def _update(self, descents: list[Descent], batch: Batch) -> UpdateResult:
        if self.settings.gradient_steps is None:
            steps, interval = self._n_updates * self._steps_per_update, self.settings.target_update_interval
            for _ in range(steps // interval - (steps - self._steps_per_update) // interval):
                self._move_target()
        return self._shortcuts.update(update, self.policy, *descents, self._update_settings)(batch)

    def _evaluate(self, obs: Any, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """The network's outputs (B, A, K), their values (B, n, m), and what advantage learning has taken from those."""
        outputs = outputs_of(self.q_net, obs, False)
        values = self._head.values(outputs)
        gaps = action_gaps(values, self._grid.spread(masks))
        return outputs, values, gap_penalties(gaps, self.settings.advantage_learning, self._support)

    def _choices(self, obs: Any, masks: th.Tensor | None) -> tuple[str, th.Tensor]:
        _, values, penalties = self._evaluate(obs, masks)
        values = (values + penalties) * self._return_scale.reward_unit
        return "mean return" if self.settings.cvar == 1 else "mean of the tail", among_legal(
            values, self._grid.spread(masks), math.nan
        )

    def _critic_outputs(self, obs: Any, bins: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        if self.settings.distribution is None:
            raise ValueError(f'This {type(self).__name__} learns only the mean. Use Rainbow, or `distribution="categorical"`.')
        outputs, _, penalties = self._evaluate(obs, masks)
        outputs, shifts = self._head.pick(outputs, bins), penalties.gather(2, bins[..., None])
        features = self.q_net.features_extractor(self.policy.preprocess(obs))
        if self._support is None:
            return (outputs + shifts).mean(1), features
        shifts = shifts.flatten(0, 1)
        pmfs, _ = project(outputs.softmax(-1).flatten(0, 1), shifts, th.ones_like(shifts), self._support.atoms)
        return pmfs.view_as(outputs).mean(1), features

    def _on_load(self, changed: Mapping[str, Any]) -> None:
        super()._on_load(changed)
        if changed.get("noisy_std", self.settings.noisy_std) != self.settings.noisy_std:
            raise ValueError(
                "`noisy_std` only sets where the noise starts, and the saved weights have their own. Leave it out."
            )
        if changed.keys() & _MOVE_THE_RETURNS:
            self._return_scale.updates_until_refit = 0

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["q_net", "q_net_target", "batch_norm_stats", "batch_norm_stats_target", "exploration_schedule"]
        return [*super()._excluded_save_params(), *rebuilt, "_head", "_update_settings"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []
