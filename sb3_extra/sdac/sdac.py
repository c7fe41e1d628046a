"""SDAC: a distributional actor-critic over binned actions."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.buffers import Batch
from sb3_extra.common.parts import Part
from sb3_extra.common.settings import own_arguments
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.images import ImageSize
from sb3_extra.envs.masks import MaskSetting
from sb3_extra.evaluation.thresholds import time_limit
from sb3_extra.fast.descent import Descent
from sb3_extra.nets.recurrent import WithMemory
from sb3_extra.risk.distribution import DistributionalAlgorithm
from sb3_extra.sdac.default_settings import (
    FIXED_BINS,
    default_budget,
    default_n_critics,
    default_net_arch,
    default_warm_up,
    entropy_share,
    longest_horizon,
    ordered_dimensions,
    task_defaults,
)
from sb3_extra.sdac.exploration import Explorer
from sb3_extra.sdac.goals import check_goal_rewards, has_goals
from sb3_extra.sdac.networks import Actor, Critics
from sb3_extra.sdac.objectives import HIGHEST_TEMPERATURE, MOST_DIMS_TO_LEAP, RETURN_UNIT, MeanReturn, Published
from sb3_extra.sdac.policies import (
    CnnLstmPolicy,
    CnnPolicy,
    MlpLstmPolicy,
    MlpPolicy,
    MultiInputLstmPolicy,
    MultiInputPolicy,
    SDACPolicy,
)
from sb3_extra.sdac.settings import SDACSettings, first_temperature
from sb3_extra.sdac.update import UpdateSettings, update
from sb3_extra.training.horizon import Horizon
from sb3_extra.training.learner import UpdateResult
from sb3_extra.training.settings import within_the_buffer

# A narrower layer loses more to the casts than it gains from bfloat16.
_WIDTH_FOR_BFLOAT16 = 128
_NO_WIDTH = 1e-12
# In multiples of the mean bonus.
_ROOM_FOR_NOVELTY = 4


class _Budget:
    """The steps of ``learn()``, unless a subclass or a model has its own: more for more numbers to look at and to choose."""

    def __get__(self, model: "SDAC | None", _: type) -> int:
        return 100_000 if model is None else default_budget(model.observation_space, model.action_space)


class SDAC(DistributionalAlgorithm):
    """A distributional actor-critic that bins each action dimension, so that its policy can have several modes.

    After arXiv 2510.17212. Arguments that SB3's SAC has too mean the same, and None is a default that depends on the spaces.
    See docs/sdac.md.

    :param update: "pathwise" follows the critic's slope through a drawn action, and "published" is the paper's, which
        discrete actions get by default. The arguments that are marked as published need it.
    :param gamma: None follows the time limit and the way in which episodes end, from 0.95 to 0.996.
    :param replay_buffer_class: None is hindsight replay where the task has goals, and ``DictReplayBuffer`` does without it.
    :param gradient_steps: None makes one update for each transition, with any number of environments. Where two critics are
        the default, it makes half as many.
    :param n_steps: The length of the returns. It is 1 with a buffer that can't do more.
    :param cut_returns: End a return before an action that the policy would no longer take.
    :param favor_recent: Replay a transition with a chance that falls linearly with its age.
    :param actor_learning_rate: None is ``learning_rate``.
    :param n_bins: Bins for each dimension of a Box action. None is 16 where actions may lie between the bins, and else 31.
    :param n_atoms: Atoms of the return distribution.
    :param v_min: The lowest atom, in units of ``reward_scale``. None follows the returns seen.
    :param v_max: The highest atom, likewise.
    :param reward_scale: "auto" keeps the task's units and moves the atoms. A number fixes the scale, and
        "max_reward" is the published rule: the largest reward seen, and at least 1.
    :param terminal_bonus: Added to the scaled reward at a termination.
    :param action_embedding: Published: the critic sees the bins' probabilities by "square_wave", for ordered bins, or by
        "one_hot".
    :param ent_coef: "auto" learns the temperature, and a number fixes it in units of reward for each nat, as in SAC. Under the
        published update, a number weighs the entropy term.
    :param target_entropy: What a learned temperature aims at, as in SAC. None is that of a Gaussian with a deviation of 0.15.
    :param entropy_floor: Published: the share of the largest entropy that is kept at the lowest and at the highest return.
    :param policy_delay: Critic updates for each actor update.
    :param target_update_interval: Critic updates for each move of the targets.
    :param novelty_bonus: The most that a state which has never been visited adds to a return, in widths of the returns' range.
    :param layer_norm: Normalise the critics' hidden layers by LayerNorm.
    :param normalize_observations: Scale vector observations by statistics that are saved with the policy: by their
        deviation ("standard"), by that of the newest quarter ("recent"), or by their extremes as published ("range").
        "all" or True is "standard", and like "recent" also scales each cell of a byte image that is under 16 cells a side.
    :param exploration_modes: Published: the probabilities of sampling with novelty, of sampling, and of the argmax.
    :param exploration_interval: Published: steps for which an environment keeps its mode.
    :param novelty_rate: Published: the chance per step that a dimension takes its least recently used bin.
    :param burst_rate: The chance per step of holding a random action for a few steps. It falls to 0 over the run.
    :param prioritized_replay: Replay transitions by the critics' error, with ``priority_alpha`` and ``priority_beta``.
    :param sequence_length: With an LSTM policy, the steps of a replayed stretch (32). Half of them go into the batch.
    :param burn_in: The steps before a stretch that the LSTM runs through first (16).
    :param action_masks: Where the legal actions come from: "method", "info" or "observation". None obeys any mask that is
        seen, and False ignores them.
    :param image_size: The side, or (height, width), to which pictures are shrunk. None is 84 for large ones, and False
        leaves them.
    :param opponent: In a PettingZoo game, a model or a function from an observation to an action, in place of self-play.
    :param cvar: Train and act for the mean of this worst share of the returns from each state on. 1 is the mean.
    :param cost_limit: Learn the best return whose mean episode cost, the sum of ``info["cost"]``, is within this limit.
    :param bfloat16: Compute the hidden layers of the critics in bfloat16. None does so where the CPU gains from it.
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
    default_timesteps: ClassVar[Any] = _Budget()
    min_anneal_steps = 20_000
    settings_class: ClassVar[Any] = SDACSettings
    settings: SDACSettings
    policy: SDACPolicy
    #: The critics that the policy was built with, so that a zip doesn't depend on today's default.
    _n_critics: int

    def __init__(
        self,
        policy: str | type[SDACPolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 300_000,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] = 16,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        *,
        update: Literal["pathwise", "published"] | None = None,
        actor_learning_rate: float | Schedule | None = None,
        n_bins: int | None = None,
        n_atoms: int = 64,
        v_min: float | None = None,
        v_max: float | None = None,
        reward_scale: float | Literal["auto", "max_reward"] = "auto",
        terminal_bonus: float = 0.0,
        action_embedding: Literal["one_hot", "square_wave"] | None = None,
        ent_coef: float | str | None = None,
        target_entropy: float | Literal["auto"] | None = None,
        entropy_floor: tuple[float, ...] | None = None,
        policy_delay: int = 2,
        target_update_interval: int = 2,
        layer_norm: bool | None = None,
        novelty_bonus: float | None = None,
        normalize_observations: bool | Literal["standard", "recent", "range", "all"] | None = None,
        cut_returns: bool = False,
        favor_recent: bool | None = None,
        exploration_modes: tuple[float, ...] | None = None,
        exploration_interval: int | None = None,
        novelty_rate: float | None = None,
        burst_rate: float = 0.0,
        prioritized_replay: bool | None = None,
        priority_alpha: float | None = None,
        priority_beta: float | None = None,
        sequence_length: int | None = None,
        burn_in: int | None = None,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        cvar: float = 1.0,
        cost_limit: float | None = None,
        bfloat16: bool | None = None,
        compile: bool = False,
        shortcuts: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        arguments = own_arguments(locals())
        if use_sde or use_sde_at_warmup or sde_sample_freq != -1:
            raise ValueError("gSDE needs a Gaussian policy. Leave out `use_sde`, `sde_sample_freq` and `use_sde_at_warmup`.")
        super().__init__(
            policy,
            env,
            learning_rate,
            action_noise=action_noise,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            seed=seed,
            action_masks=action_masks,
            image_size=image_size,
            opponent=opponent,
            action_bins=FIXED_BINS if n_bins is None else n_bins,
            support_multi_env=True,
            sde_support=False,
        )
        self._give(arguments | ({"target_entropy": None} if target_entropy == "auto" else {}))
        #: The size of one unit of ``v_min``, ``v_max`` and ``terminal_bonus``.
        self._unit = 1.0
        self._chose_hindsight = False
        if self.env is not None:
            self._look_at_task(self.env, arguments)
        if _init_setup_model:
            self._setup_model()

    @property
    def _ordered(self) -> list[bool]:
        return ordered_dimensions(self.adapter.actions.own_space)

    def _look_at_task(self, env: VecEnv, given: Mapping[str, Any]) -> None:
        """Settle the defaults that need the environment itself. A loaded model has them from its zip."""
        needs_own_buffer = any(given[name] for name in ("prioritized_replay", "favor_recent", "optimize_memory_usage"))
        needs_own_buffer |= given["n_steps"] not in (None, 1) or issubclass(self.policy_class, WithMemory)
        needs_own_buffer |= self.adapter.uses_masks or self._uses_costs
        if self.replay_buffer_class is None and not needs_own_buffer and has_goals(env):
            self.replay_buffer_class, self._chose_hindsight = HerReplayBuffer, True
        update, own_spaces = given["update"] or self._default_update, (self.observation_space, self.action_space)
        self._net_arch = default_net_arch(update, *own_spaces)
        # Two critics take about as long as one with twice the updates.
        self._steps_per_update = self._n_critics = default_n_critics(update, *own_spaces)
        if update == "pathwise":
            self._horizon = Horizon(longest_horizon(*own_spaces), time_limit(env))
            has_steps = self.n_steps or self.replay_buffer_class or "n_steps" in (self.replay_buffer_kwargs or {})
            self._following = ["gamma"] * (self.gamma is None) + ["n_steps"] * (not has_steps)

    @property
    def _default_update(self) -> str:
        return "pathwise" if any(self._ordered) else "published"

    def _horizon_defaults(self) -> dict[str, Any]:
        """A longer horizon takes longer returns to cross it in as few updates."""
        steps = self._horizon.steps(self._horizon.limit**1.25 / 25)
        return {"gamma": 1 - 1 / steps, "n_steps": max(round(steps / 50), 1)}

    def _defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        update = given.get("update", self._default_update)
        defaults = {
            "update": update,
            **self._horizon_defaults(),
            **task_defaults(update, self.observation_space, self.action_space),
        }
        defaults["learning_starts"] = default_warm_up(self.observation_space, self.action_space, self._horizon.stated_limit)
        return within_the_buffer(super()._defaults(given) | defaults, given, issubclass(self.policy_class, WithMemory))

    def _check_settings(self) -> None:
        super()._check_settings()
        if self.action_noise is not None and not isinstance(self.action_space, spaces.Box):
            raise ValueError(f"`action_noise` needs Box actions, not {self.action_space}. Use `burst_rate` instead.")

    def _network_arguments(self) -> dict[str, Any]:
        names, settings = ("n_bins", "n_atoms", "layer_norm", "normalize_observations"), self.settings
        arguments = {name: value for name, value in vars(settings).items() if name in names}
        arguments |= {"action_embedding": settings.action_embedding or "value", "ordered": self._ordered}
        arguments |= {"temperature": first_temperature(settings.ent_coef) or 1.0}
        return arguments if "n_critics" in self.policy_kwargs else arguments | {"n_critics": self._n_critics}

    def _setup_model(self) -> None:
        super()._setup_model()
        self._explorer = Explorer.new(self._grid.sizes) if self.settings.update == "published" else None
        self.policy.reward_unit.fill_(self._unit)
        self._follow_settings()

    def _parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {"novelty": self.policy.novelty}
        return super()._parts() | parts | ({} if self._explorer is None else {"explorer": self._explorer})

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        if names & {"v_min", "v_max", "reward_scale", "terminal_bonus", "ent_coef", "novelty_bonus"}:
            self._return_scale.updates_until_refit = 0
        if "bfloat16" in names:
            self._forget_recordings()
            self._shortcuts.check(*self._optimizers())
        if "ent_coef" in names and (start := first_temperature(self.settings.ent_coef)):
            self.actor.limit_temperature(start, start)
        self._follow_settings()

    def _follow_settings(self) -> None:
        settings = self.settings
        gains = self.device.type == "cpu" and th.cpu._is_avx512_bf16_supported() and settings.update == "pathwise"
        gains = gains and self.critic.obs_in.bias.shape[-1] >= _WIDTH_FOR_BFLOAT16
        self.critic.in_bfloat16 = self.critic_target.in_bfloat16 = gains if settings.bfloat16 is None else settings.bfloat16
        objective: MeanReturn | Published
        if settings.entropy_floor is not None:
            objective = Published(float(settings.ent_coef), *settings.entropy_floor, cvar=settings.cvar)  # type: ignore[misc]
        else:
            start = first_temperature(settings.ent_coef)
            share = start and entropy_share(self._grid, self._ordered, settings.target_entropy)
            leaps = self._grid.n_dims <= MOST_DIMS_TO_LEAP
            objective = MeanReturn(share, max(start or 0, HIGHEST_TEMPERATURE), settings.cvar, leaps)
        cut_returns = settings.cut_returns and settings.n_steps > 1
        self._update_settings = UpdateSettings(
            settings.gamma, settings.tau, objective, cut_returns, settings.terminal_bonus, settings.novelty_bonus > 0
        )

    @property
    def log_ent_coef(self) -> th.Tensor | None:
        """As in SAC, the logarithm of a learned temperature, and None for a fixed one."""
        return self.actor.log_temperature().detach()[None] if isinstance(self.settings.ent_coef, str) else None

    @property
    def ent_coef_tensor(self) -> th.Tensor | None:
        """As in SAC, a fixed ``ent_coef``, and None for a learned one."""
        return None if isinstance(ent_coef := self.settings.ent_coef, str) else th.tensor(float(ent_coef), device=self.device)

    @property
    def actor(self) -> Actor:  # type: ignore[override]
        return self.policy.actor

    @property
    def actor_target(self) -> Actor:
        return self.policy.actor_target

    @property
    def critic(self) -> Critics:
        return self.policy.critic

    @property
    def critic_target(self) -> Critics:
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
        choose = partial(grid.random, n_envs, self._collector.masks) if warming_up else self._explore
        self._holds.step(n_envs, grid.n_dims)
        bins = self._with_bursts(choose, warming_up)
        if grid.is_continuous and bins.dtype.kind != "f":
            bins = np.clip(bins + np.random.random(bins.shape) - 0.5, 0, grid.sizes - 1)
        if action_noise is not None:
            bins = np.clip(bins + np.reshape(action_noise(), (n_envs, -1)) * grid.per_unit, 0, grid.sizes - 1)
            bins = bins if grid.is_continuous else np.rint(bins).astype(np.int64)
        if self._explorer is not None:
            self._explorer.note(bins)
        actions = grid.to_env(bins)
        is_rounded = grid.is_continuous and not (grid.is_even and actions.dtype.kind == "f")
        return actions, grid.to_stored(grid.nearest(actions) if is_rounded else bins)

    def _explore(self) -> np.ndarray:
        policy, settings, inputs = self.policy, self.settings, (self._collector.network_input, self._collector.masks)
        if self._explorer is None:
            return self._shortcuts.forward(policy.sample_bins)(*inputs, self._holds.levels).cpu().numpy()
        logits = self._shortcuts.forward(policy.logits, policy.actor)(*inputs).cpu().numpy()
        return self._explorer.choose(logits, settings.exploration_modes, settings.exploration_interval, settings.novelty_rate)  # type: ignore[arg-type]

    def _optimizers(self) -> list[th.optim.Optimizer]:
        return [self.policy.critic_optimizer, self.policy.actor_optimizer]

    def _update_learning_rate(self, optimizers: Any) -> None:
        super()._update_learning_rate(optimizers)
        if self.settings.actor_learning_rate is not None:
            update_learning_rate(self.policy.actor_optimizer, self._rate_of(self.settings.actor_learning_rate))

    def _has_ends_by_hand(self) -> bool:
        return (self.settings.v_min, self.settings.v_max, self.settings.reward_scale) != (None, None, "auto")

    def _fit_support(self) -> None:
        settings, support = self.settings, self.policy.support
        if self._chose_hindsight and self._replay.n_stored and self.env is not None:
            check_goal_rewards(self.env, self.replay_buffer)  # type: ignore[arg-type]
            self._chose_hindsight = False
        if settings.reward_scale == "max_reward":
            self._unit = max(self._unit, self._reward_range()[1])
        else:
            self._unit = 1.0 if settings.reward_scale == "auto" else float(settings.reward_scale)
        self.policy.reward_unit.fill_(self._unit)
        if settings.reward_scale == "auto":
            low, high = self._replay.return_range(settings.gamma, settings.terminal_bonus)
            support.fit(*self._fit_novelty(low, high), settings.v_min, settings.v_max, self.policy.atom_weights())
        else:  # As published, the critics are left to find out that the scale has changed.
            low, high = settings.fixed_ends
            support.move(low * self._unit, high * self._unit, [])
            self._fit_novelty(low * self._unit, high * self._unit)
        if settings.update == "pathwise" and not isinstance(settings.ent_coef, str):
            temperature = settings.ent_coef / (RETURN_UNIT * (support.ends[1] - support.ends[0]).item())
            self.actor.limit_temperature(temperature, temperature)

    def _reward_range(self) -> tuple[float, float]:
        """The lowest and the highest stored reward, as the critics get them."""
        stored = [buffer.rewards[: buffer.size()] for buffer in self._replay.filled()]
        ends = np.array([min(map(np.min, stored)), max(map(np.max, stored))])
        low, high = ReplayBuffer._normalize_reward(ends, self._replay.normalizer).tolist()
        return low, high

    def _fit_novelty(self, low: float, high: float) -> tuple[float, float]:
        """Scale the bonus to the range of the returns, and widen that range by the room which the bonus needs."""
        if not self.settings.novelty_bonus:
            return low, high
        # An offset in the rewards widens the range, and must not raise the bonus. Where all are 0, any unit will do for it.
        least, most = self._reward_range()
        width = min(high - low, (most - least) / max(1 - self.settings.gamma, 1e-12)) or high - low or _NO_WIDTH
        weight = self.settings.novelty_bonus * width * self._annealing_remaining
        room = min(_ROOM_FOR_NOVELTY * self.policy.novelty.fit(self._replay.count_all(), weight), width)
        return low - room / 2, high + room

    def _update(self, descents: list[Descent], batch: Batch) -> UpdateResult:
        settings, count = self.settings, self._n_updates
        due = count % settings.policy_delay == 0, count % settings.target_update_interval == 0, self._replay.is_offline
        return self._shortcuts.update(update, self.policy, *descents, self._update_settings, *due)(batch)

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
        return policy.critic(features, policy.embedding.of_bins(bins), exact=True).softmax(-1).mean(0), features

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_update_settings"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.actor_optimizer", "policy.critic_optimizer"], []
