"""SDAC: a distributional actor-critic over binned actions."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule, update_learning_rate

from sb3_extra.common.base.algorithm import copy_settings
from sb3_extra.common.base.beliefs import DistributionalAlgorithm
from sb3_extra.common.buffers import Batch
from sb3_extra.common.envs.door import AnyEnv
from sb3_extra.common.fast.descent import Descent
from sb3_extra.sdac.defaults import (
    BudgetBySize,
    EarlyFall,
    gains_from_bfloat16,
    ordered_dimensions,
    settle_defaults,
    target_entropy,
)
from sb3_extra.sdac.exploration import Explorer, search_rate
from sb3_extra.sdac.networks import Actor, Critics, NormedCritics
from sb3_extra.sdac.objectives import MOST_DIMS_TO_LEAP, MeanReturn, Published
from sb3_extra.sdac.policies import (
    CnnLstmPolicy,
    CnnPolicy,
    MlpLstmPolicy,
    MlpPolicy,
    MultiInputLstmPolicy,
    MultiInputPolicy,
    SDACPolicy,
)
from sb3_extra.sdac.settings import check_settings, fixed_ends
from sb3_extra.sdac.update import UpdateSettings, update, with_terminal_bonus


class SDAC(DistributionalAlgorithm):
    """A distributional actor-critic that bins each action dimension, so that its policy can have several modes.

    After arXiv 2510.17212. Arguments that SB3's SAC has too mean the same, and None is a default that depends on the spaces.
    Discrete actions get the published update, and so does any argument that is marked as that update's. See docs/sdac.md.

    :param gradient_steps: None makes one update for every two transitions, with any number of environments.
    :param n_steps: The length of the returns. It is 1 with a buffer that can't do more.
    :param cut_returns: End a return before an action that the policy would no longer take.
    :param actor_learning_rate: None is ``learning_rate``.
    :param n_bins: Bins for each dimension of a Box action.
    :param n_atoms: Atoms of the return distribution.
    :param v_min: The lowest atom, in units of ``reward_scale``. None follows the returns seen.
    :param v_max: The highest atom, likewise.
    :param reward_scale: "auto" keeps the task's units and moves the atoms. A number fixes the scale, and
        "max_reward" is the published rule: the largest reward seen, and at least 1.
    :param terminal_bonus: Added to the scaled reward at a termination.
    :param action_embedding: What the critic sees: a drawn action's "value", or as published the bins' probabilities, by
        "square_wave" for ordered bins and "one_hot" for unordered ones. "auto" goes by the space.
    :param ent_coef: "auto" learns a temperature, and "auto_0.1" starts it there. A number weighs the published entropy term.
    :param entropy_floor: Published: the share of the largest entropy that is kept at the lowest and at the highest return.
    :param policy_delay: Critic updates for each actor update.
    :param target_update_interval: Critic updates for each move of the targets.
    :param layer_norm: Normalise the critics' hidden layers by LayerNorm.
    :param batch_norm: Normalise them by BatchNorm, and keep their weights at unit length.
    :param normalize_observations: Scale vector observations by statistics that are saved with the policy: by their
        deviation ("standard"), by that of the newest quarter ("recent"), or by their extremes as published ("range" or True).
        "all" is "standard", and like "recent" also scales each cell of a byte image that is under 16 cells a side.
    :param exploration_modes: Published: the probabilities of sampling with novelty, of sampling, and of the argmax.
    :param exploration_interval: Published: steps for which an environment keeps its mode.
    :param novelty_rate: Published: the chance per step that a dimension takes its least recently used bin.
    :param burst_rate: The chance per step of holding a random action for a few steps. It falls to 0 over the run.
        None bursts only while the reward is sparse.
    :param prioritized_replay: Replay transitions by the critics' error, with ``priority_alpha`` and ``priority_beta``.
    :param sequence_length: With an LSTM policy, the steps of a replayed stretch (32). Half of them go into the batch.
    :param burn_in: The steps before a stretch that the LSTM runs through first (16).
    :param action_masks: Where the legal actions come from: "method", "info" or "observation".
    :param cvar: Train and act for the mean of this worst share of the returns from each state on. 1 is the mean.
    :param bfloat16: Compute the hidden layers of a BatchNorm critic in bfloat16. None does so where the CPU gains from it.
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
    default_timesteps: ClassVar[Any] = BudgetBySize()
    policy: SDACPolicy
    # These may be None only until ``settle_defaults``.
    normalize_observations: Any
    cut_returns: Any
    ent_coef: Any
    burst_rate: Any
    exploration_modes: Any
    exploration_interval: Any
    novelty_rate: Any
    target_update_interval: Any
    _n_critics: int
    #: Without a ``burst_rate``, the chance of a burst follows the rewards, until they turn out to be dense.
    _may_search, _search_rate = False, 0.0

    def __init__(
        self,
        policy: str | type[SDACPolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 300_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 8,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        *,
        actor_learning_rate: float | Schedule | None = None,
        n_bins: int = 31,
        n_atoms: int = 64,
        v_min: float | None = None,
        v_max: float | None = None,
        reward_scale: float | Literal["auto", "max_reward"] = "auto",
        terminal_bonus: float = 0.0,
        action_embedding: Literal["auto", "value", "one_hot", "square_wave"] = "auto",
        ent_coef: float | str | None = None,
        entropy_floor: tuple[float, ...] | None = None,
        policy_delay: int = 2,
        target_update_interval: int | None = None,
        layer_norm: bool | None = None,
        batch_norm: bool | None = None,
        normalize_observations: bool | Literal["standard", "recent", "range", "all"] | None = None,
        cut_returns: bool | None = None,
        exploration_modes: tuple[float, ...] | None = None,
        exploration_interval: int | None = None,
        novelty_rate: float | None = None,
        burst_rate: float | None = None,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        action_masks: Literal["method", "info", "observation"] | None = None,
        cvar: float = 1.0,
        bfloat16: bool | None = None,
        compile: bool = False,
        shortcuts: bool = True,
        use_sde: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,
            gradient_steps,  # type: ignore[arg-type]
            action_noise,
            replay_buffer_class,
            copy_settings(replay_buffer_kwargs),
            optimize_memory_usage,
            n_steps,  # type: ignore[arg-type]
            policy_kwargs=copy_settings(policy_kwargs),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            sequence_length=sequence_length,
            burn_in=burn_in,
            action_masks=action_masks,
            action_bins=n_bins,
            support_multi_env=True,
            sde_support=False,
        )
        self.actor_learning_rate = actor_learning_rate
        self.n_bins, self.action_embedding = n_bins, action_embedding
        self.n_atoms, self.v_min, self.v_max = n_atoms, v_min, v_max
        self.reward_scale, self.terminal_bonus = reward_scale, terminal_bonus
        self.ent_coef, self.entropy_floor = ent_coef, entropy_floor
        self.policy_delay, self.target_update_interval = policy_delay, target_update_interval
        self.layer_norm, self.batch_norm, self.cut_returns = layer_norm, batch_norm, cut_returns
        self.normalize_observations = normalize_observations
        self.exploration_modes, self.exploration_interval = exploration_modes, exploration_interval
        self.novelty_rate, self.burst_rate, self.use_sde, self.compile = novelty_rate, burst_rate, use_sde, compile
        self.prioritized_replay, self.priority_alpha, self.priority_beta = prioritized_replay, priority_alpha, priority_beta
        self.shortcuts, self.bfloat16 = shortcuts, bfloat16
        self._explorer: Explorer | None = None
        #: The size of one unit of ``v_min``, ``v_max`` and ``terminal_bonus``.
        self._unit = 1.0
        self.cvar = cvar
        if _init_setup_model:
            self._setup_model()

    def _check_settings(self) -> None:
        settle_defaults(self)
        super()._check_settings()
        check_settings(self)

    def _network_arguments(self) -> dict[str, Any]:
        names = "n_bins", "n_atoms", "action_embedding", "layer_norm", "batch_norm", "ent_coef", "normalize_observations"
        arguments = {name: getattr(self, name) for name in names}
        if "n_critics" not in self.policy_kwargs:
            arguments["n_critics"] = self._n_critics
        is_mixed = self.action_embedding == "value" and not isinstance(self.action_space, spaces.Box)
        return arguments | ({"ordered": ordered_dimensions(self)} if is_mixed else {})

    def _setup_model(self) -> None:
        super()._setup_model()
        self._target_entropy = target_entropy(self._grid, ordered_dimensions(self))
        if isinstance(self.critic, NormedCritics) and isinstance(self.critic_target, NormedCritics):
            bfloat16 = gains_from_bfloat16(self) if self.bfloat16 is None else self.bfloat16
            self.critic.in_bfloat16 = self.critic_target.in_bfloat16 = bfloat16

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        return self.policy.actor

    @property
    def actor_target(self) -> Actor:
        return self.policy.actor_target

    @property
    def critic(self) -> Critics | NormedCritics:
        return self.policy.critic

    @property
    def critic_target(self) -> Critics | NormedCritics:
        return self.policy.critic_target

    def _stored_action_space(self) -> spaces.Space:
        return self.policy.grid.stored_space

    def _predict(
        self, observation: Any, state: Any, episode_start: np.ndarray | None, deterministic: bool, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        return self.policy.predict(observation, state, episode_start, deterministic, masks)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        grid, warming_up = self._grid, self.num_timesteps < learning_starts
        if self._explorer is None or len(self._explorer.modes) != n_envs:
            self._explorer = Explorer.new(n_envs, grid.sizes)
        choose = partial(grid.random, n_envs, self._last_masks) if warming_up else self._explore
        bins = self._with_bursts(choose, self.burst_rate or self._search_rate, warming_up)
        if action_noise is not None or grid.is_continuous:
            noise = 0 if action_noise is None else np.reshape(action_noise(), (n_envs, -1)) * grid.per_unit
            within = np.random.random(bins.shape) - 0.5 if grid.is_continuous else 0
            bins = np.clip(bins + within + noise, 0, grid.sizes - 1)
        self._explorer.note(nearest := np.rint(bins).astype(np.int64))
        actions = grid.to_env(bins if grid.is_continuous else nearest)
        return actions, grid.to_stored(grid.nearest(actions) if grid.is_continuous else nearest)

    def _explore(self) -> np.ndarray:
        assert self._explorer is not None
        logits = (
            self._shortcuts.forward(self.policy.logits, self.policy.actor)(self._network_input, self._last_masks).cpu().numpy()
        )
        return self._explorer.choose(logits, self.exploration_modes, self.exploration_interval, self.novelty_rate)

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.policy.critic_optimizer, self.policy.actor_optimizer]

    def _rate_now(self) -> float:
        if isinstance(schedule := self.learning_rate, EarlyFall):
            return schedule(min(self._current_progress_remaining, 1 - self.num_timesteps / schedule.most_steps))
        return super()._rate_now()

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if self.actor_learning_rate is not None:
            rate = FloatSchedule(self.actor_learning_rate)(self._current_progress_remaining)
            update_learning_rate(self.policy.actor_optimizer, rate)

    def _has_ends_by_hand(self) -> bool:
        return (self.v_min, self.v_max, self.reward_scale) != (None, None, "auto")

    def _fit_support(self) -> None:
        normalizer, support = self._replay.normalizer, self.policy.support
        if self._may_search and self._replay.n_stored:
            self._search_rate = search_rate(self.replay_buffer)
            self._may_search = self._search_rate > 0
        if self.reward_scale == "auto":
            low, high = self._replay.return_range(self.gamma, self.terminal_bonus)
            support.fit(low, high, self.v_min, self.v_max, self.policy.atom_weights())
            return
        if self.reward_scale == "max_reward":
            for buffer in self._replay.filled():
                self._unit = max(
                    self._unit, float(buffer._normalize_reward(buffer.rewards[: buffer.size()], normalizer).max())
                )
        else:
            self._unit = float(self.reward_scale)
        low, high = fixed_ends(self)
        # As published, the critics are left to find out that the scale has changed.
        support.move(low * self._unit, high * self._unit, [])

    def _objective(self) -> MeanReturn | Published:
        if self.entropy_floor is not None:
            first, last = self.entropy_floor
            return Published(self.ent_coef, first, last, self.cvar)
        # Offline, nothing would ever correct the critic's guess about a random action.
        leaps = self._grid.n_dims <= MOST_DIMS_TO_LEAP and not self._replay.is_offline
        return MeanReturn(self._target_entropy, self.cvar, leaps)

    def _update(self, descents: list[Descent], batch: Batch) -> tuple[Any, ...]:
        if self.terminal_bonus:
            batch = with_terminal_bonus(batch, self.terminal_bonus * self._unit, self.gamma)
        due = self._n_updates % self.policy_delay == 0, self._n_updates % self.target_update_interval == 0
        settings = UpdateSettings(self.gamma, self.tau, self._objective(), self.cut_returns and self.n_steps > 1, *due)
        return self._shortcuts.update(update, self.policy, *descents, settings)(batch)

    @th.no_grad()
    def action_probabilities(
        self, observation: Any, *, state: Any = None, episode_start: Any = None, action_masks: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The value of each bin, of shape (n, m), and the chance that ``predict`` samples it, (n, m) or (batch, n, m).

        A dimension with fewer than m bins repeats its last value, with probability zero.
        """
        obs, masks, several, _ = self._read(observation, state, episode_start, action_masks)
        probabilities = self._choices(obs, masks)[1].cpu().numpy()
        return self.policy.grid.values.copy(), probabilities if several else probabilities[0]

    def _choices(self, obs: Any, masks: th.Tensor | None) -> tuple[str, th.Tensor]:
        return "probability", self.policy.logits(self.policy.predicting_network, obs, masks).softmax(-1)

    def _critic_outputs(self, obs: Any, bins: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        policy = self.policy
        features = policy.critic.features_extractor(policy.preprocess(obs))
        return policy.critic(features, policy.embedding.of_bins(bins)).softmax(-1).mean(0), features

    def _on_load(self, changed: Iterable[str]) -> None:
        super()._on_load(changed)
        if "burst_rate" in changed:
            self._may_search, self._search_rate = False, 0.0

    @classmethod
    def _upgrade(cls, data: dict[str, Any], tensors: dict[str, Any]) -> None:
        super()._upgrade(data, tensors)
        data["batch_norm"] = False

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", "policy.critic_optimizer"], []
