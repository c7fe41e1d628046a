"""The loop that SDAC and the DQN family share: collect, store, replay."""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger, should_collect_more_steps, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.common.base.algorithm import ExtraAlgorithm, copy_settings
from sb3_extra.common.base.metrics import Metrics
from sb3_extra.common.buffers import Batch, TransitionBuffer
from sb3_extra.common.buffers.replay import MEMORY_KEY
from sb3_extra.common.buffers.replaying import Findings, Path, Replay
from sb3_extra.common.buffers.settings import settle_replay_settings, settle_sequence_settings
from sb3_extra.common.buffers.tools import check_memory, cut_episodes, with_masks
from sb3_extra.common.checks import check_choice, check_flag, check_int, check_number
from sb3_extra.common.envs.action_grid import ActionGrid
from sb3_extra.common.envs.dict_obs import by_key
from sb3_extra.common.envs.finite import FiniteGuard
from sb3_extra.common.envs.idle import IDLE_KEY
from sb3_extra.common.envs.masks import check_masks
from sb3_extra.common.envs.vector import without_idle_steps
from sb3_extra.common.exploration.bursts import Bursts
from sb3_extra.common.fast.descent import Descent
from sb3_extra.common.fast.runtime import training_runtime, wants_threads
from sb3_extra.common.fast.shortcuts import Shortcuts
from sb3_extra.common.logged.reading import read_log
from sb3_extra.common.nets.memory import Sequences
from sb3_extra.common.nets.obs_scaler import observe
from sb3_extra.common.nets.recurrent import WithMemory
from sb3_extra.common.rl.return_scale import ReturnScale
from sb3_extra.common.rl.support import Support
from sb3_extra.common.saving.files import Target

# Reading metrics from a GPU waits for it, so there it is done for the log, and otherwise after this many updates.
_UPDATES_PER_READ = 1000
_MOST_UPDATES_FOR_WARM_UP = 1000

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="ExtraOffPolicyAlgorithm")


class ExtraOffPolicyAlgorithm(ExtraAlgorithm, OffPolicyAlgorithm):
    """SB3's off-policy loop with a lean step, and without its ways of losing or inventing a transition.

    A subclass says how to act in ``_sample_action``, and how to learn from a batch in ``_update``.
    """

    #: With ``gradient_steps=None``, one update is made for so many transitions, however many environments there are.
    _steps_per_update: ClassVar[int] = 2
    _default_n_steps: ClassVar[int] = 1
    _default_prioritized_replay: ClassVar[bool] = False

    burst_rate: float
    #: ``_annealing_remaining`` takes at least so many steps to fall to 0.
    min_anneal_steps: int = 0
    compile: bool
    shortcuts: bool
    normalize_observations: bool | str
    prioritized_replay: bool | None
    priority_alpha: float | None
    priority_beta: float | None

    _grid: ActionGrid
    #: The atoms, if the critic has any.
    _support: Support | None
    #: The remaining progress as exploration and priorities see it. Going on with a run never raises it.
    _annealing_remaining = 1.0
    #: Whether the policy comes from a file or from logged data, so that ``learn`` doesn't begin with random actions.
    _is_informed = False
    #: Whether it has learnt with demonstrations, which its zip doesn't hold.
    _had_demonstrations = False
    #: The widths that the policy was built with, so that a zip doesn't depend on today's default.
    _net_arch: Any = None
    #: The masks of ``_last_obs``, once they have been asked for.
    _last_masks: np.ndarray | None = None
    #: By this a loaded model knows the buffer that it had when it was saved.
    _buffer_fingerprint: int | None = None

    #: For a policy with memory, each environment's state before ``_last_obs``.
    _last_state: np.ndarray | None = None
    #: What the acting network takes for ``_last_obs``.
    _network_input: Any

    def __init__(
        self, *args: Any, sequence_length: int | None = None, burn_in: int | None = None, device: Any = "auto", **kwargs: Any
    ) -> None:
        self.sequence_length, self.burn_in = sequence_length, burn_in
        self._replay, self._return_scale, self._metrics = Replay(self), ReturnScale(), Metrics()
        self._bursts, self._chooses_device = Bursts.none(), device == "auto"
        super().__init__(*args, device=device, **kwargs)

    def _check_settings(self) -> None:
        super()._check_settings()
        check_int("buffer_size", self.buffer_size, 1)
        check_int("batch_size", self.batch_size, 1)
        check_number("learning_starts", self.learning_starts, 0)
        check_number("tau", self.tau, 0, 1)
        check_choice(
            "normalize_observations", self.normalize_observations, (False, True, "standard", "recent", "range", "all")
        )
        check_number("burst_rate", self.burst_rate, 0, 1)
        check_flag("compile", self.compile)
        check_flag("shortcuts", self.shortcuts)
        if self.gradient_steps is not None:
            check_int("gradient_steps", self.gradient_steps, -1)
        if isinstance(self.train_freq, list):
            self.train_freq = tuple(self.train_freq)
        self._convert_train_freq()
        assert isinstance(self.train_freq, TrainFreq)
        check_int("train_freq", self.train_freq.frequency, 1)
        if self.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("A `train_freq` in episodes needs a single environment. Give it in steps.")
        settle_replay_settings(self, self._default_n_steps, self._default_prioritized_replay)
        settle_sequence_settings(self, issubclass(self.policy_class, WithMemory))

    def _setup_model(self) -> None:
        self._check_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        arguments = self._network_arguments()
        for name in arguments.keys() & self.policy_kwargs.keys():
            raise ValueError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        arguments |= copy_settings(self.policy_kwargs)
        if self._net_arch is not None:
            arguments.setdefault("net_arch", self._net_arch)
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        if self._chooses_device and not self._wants_threads():
            self.device = th.device("cpu")
        self.policy.to(self.device)
        self._net_arch, self._support = getattr(self.policy, "net_arch", None), getattr(self.policy, "support", None)
        # A policy that was written for SB3's DQN has no grid.
        self._grid = getattr(self.policy, "grid", None) or ActionGrid(self.action_space).to(self.device)
        self._shortcuts = Shortcuts(self.policy, self.shortcuts, self.compile)
        self._replay.action_space = self._stored_action_space()
        if (saved := vars(self).pop("replay_buffer", None)) is not None:
            self._replay.adopt(saved, self._buffer_fingerprint)
        if self.env is not None:
            self._on_new_env()

    def _network_arguments(self) -> dict[str, Any]:
        """The model's own settings that its policy must be built with."""
        raise NotImplementedError

    def _stored_action_space(self) -> spaces.Space:
        return self.action_space

    def _on_new_env(self) -> None:
        if self._uses_masks and not issubclass(self.replay_buffer_class or TransitionBuffer, TransitionBuffer):
            raise ValueError("The environment has action masks, which `replay_buffer_class` can't store. Leave it out.")
        if isinstance(self.action_noise, VectorizedActionNoise) and self.action_noise.n_envs != self.n_envs:
            self.action_noise = self.action_noise.base_noise  # SB3 makes a copy for each environment again.
        self._last_masks = None
        self._replay.follow_env()

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.batch_size)

    # Collecting

    def _learn(self, total_timesteps: int, callback: Any, log_interval: int | None, **arguments: Any) -> None:  # type: ignore[override]
        check_memory(self.replay_buffer, total_timesteps)
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **arguments)
        if arguments["reset_num_timesteps"] and not self._is_informed:
            self._annealing_remaining = 1.0
        self._take_in_foreign_rows()
        if self._had_demonstrations and self._replay.demonstrations is None:
            self._had_demonstrations = False
            warnings.warn(
                "This model learnt from demonstrations, which a zip doesn't hold, and it may forget what they taught. To keep "
                "them in its batches, call `add_demonstrations` again.",
                stacklevel=4,
            )
        if self._replay.demonstrations is not None and not self._n_updates:
            self._train_offline(int(min(self.learning_starts, total_timesteps, _MOST_UPDATES_FOR_WARM_UP)))
        callback.on_training_start(locals() | arguments, globals())
        assert self.env is not None and isinstance(self.train_freq, TrainFreq)
        random_until = 0 if self._is_informed else self.learning_starts
        while self.num_timesteps < total_timesteps:
            rollout = self.collect_rollouts(
                self.env, callback, self.train_freq, self.replay_buffer, self.action_noise, random_until, log_interval
            )
            if not rollout.continue_training:
                break
            if self._has_enough_data() and (n_updates := self._updates_due(rollout.episode_timesteps)) > 0:
                self.train(gradient_steps=n_updates, batch_size=self.batch_size)
        self._log_updates()
        callback.on_training_end()

    def _has_enough_data(self) -> bool:
        replay = self._replay
        if replay.demonstrations is not None:
            return True
        # A loaded model's step count goes on, but its buffer starts empty.
        is_refilling = self._auto_run is not None and replay.n_stored <= self.learning_starts and not replay.buffer.full
        return self.num_timesteps > self.learning_starts and not is_refilling and replay.can_sample()

    def _updates_due(self, n_collected: int) -> int:
        if self.gradient_steps is None:
            return self.num_timesteps // self._steps_per_update - (self.num_timesteps - n_collected) // self._steps_per_update
        return n_collected if self.gradient_steps < 0 else self.gradient_steps

    def _start_episodes(self) -> None:
        self._last_masks = None
        self._last_state = self.policy.memory.blank(self.n_envs) if isinstance(self.policy, WithMemory) else None
        cut_episodes(self.replay_buffer)
        super()._start_episodes()

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """As in SB3, whose names the local variables keep because callbacks read them."""
        callback.on_rollout_start()
        self._shortcuts.check(*self._optimizers())
        if self._uses_masks and self._last_masks is None:
            self._last_masks = self._ask_masks()
        guard = FiniteGuard(env, self._vec_normalize_env)
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        while continue_training and should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            self._network_input, next_state = self._recall()
            actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
            new_obs, rewards, dones, infos = guard.step(actions, self.num_timesteps + env.num_envs)
            self.num_timesteps += env.num_envs
            num_collected_steps += 1
            callback.update_locals(locals())
            # The step has happened, so it is stored even when a callback stops the run.
            continue_training = bool(callback.on_step())
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._last_state = None if next_state is None else next_state * ~dones[:, None]
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            lowest = self._annealing_remaining - env.num_envs / max(self.min_anneal_steps, 1)
            self._annealing_remaining = min(self._annealing_remaining, max(self._current_progress_remaining, lowest))
            self._on_step()
            self._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0].tolist():
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if env.num_envs > 1 else {}))
                if IDLE_KEY in infos[index]:
                    continue
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
        self._take_in_new_rows()
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _recall(self) -> tuple[Any, np.ndarray | None]:
        """The acting network's input and its next state. A memory moves on at every step, whoever chooses the action."""
        if self._last_state is None:
            return self._last_obs, None
        assert isinstance(self.policy, WithMemory)
        recall = self._shortcuts.forward(self.policy.recall, self.policy.collecting_network)
        recalled, state = recall(Sequences.step(self._last_obs, self._last_state))
        return recalled, state.cpu().numpy()

    def _with_bursts(
        self, choose: Callable[[], np.ndarray], rate: float, warming_up: bool, at_once: Sequence[bool] = ()
    ) -> np.ndarray:
        """The bins to collect with: those of ``choose``, or a burst's. The warm-up is all bursts."""
        if not rate and not any(at_once):
            return choose()
        rate = 1.0 if warming_up else rate * self._annealing_remaining
        return self._bursts.interrupt(choose, self._grid, self.n_envs, rate, self._last_masks, at_once)

    def _ask_masks(self) -> np.ndarray:
        assert self.env is not None
        return check_masks(self.env.env_method("action_masks"), self.n_envs, self._grid.sizes.tolist())

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        normalizer = self._replay.normalizer
        obs, stored_obs = self._last_obs, new_obs
        if normalizer is not None:
            obs, stored_obs, reward = self._last_original_obs, normalizer.get_original_obs(), normalizer.old_reward
        next_obs = stored_obs
        for index in dones.nonzero()[0].tolist():
            if (last := infos[index].get("terminal_observation")) is None:
                continue
            if next_obs is stored_obs:
                next_obs = copy.deepcopy(stored_obs)
            for key, value in by_key(last if normalizer is None else normalizer.unnormalize_obs(last)).items():
                by_key(next_obs)[key][index] = value
        if (masks := self._last_masks) is not None:
            self._last_masks = self._ask_masks()
            infos = with_masks(infos, dones, masks, self._last_masks)
        if self._last_state is not None:
            infos = [info | {MEMORY_KEY: state} for info, state in zip(infos, self._last_state, strict=True)]
        assert self.env is not None
        if row := without_idle_steps(self.env, obs, next_obs, buffer_action, reward, dones, infos):
            replay_buffer.add(*row)
        self._last_obs, self._last_original_obs = new_obs, stored_obs

    def _take_in_new_rows(self) -> None:
        batches = self._replay.new_observations()
        for batch in batches if self.normalize_observations else ():
            observe(self.policy.preprocess, batch)  # type: ignore[arg-type]

    def _take_in_foreign_rows(self) -> None:
        """Transitions that were loaded or added by hand are scaled like any others."""
        if self._replay.has_new_rows():
            self._take_in_new_rows()
            self._return_scale.updates_until_refit = 0

    # Learning

    def _optimizers(self) -> list[th.optim.Optimizer]:
        raise NotImplementedError

    def _rate_now(self) -> float:
        return self.lr_schedule(self._current_progress_remaining)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        self.logger.record("train/learning_rate", rate := self._rate_now())
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _fit_support(self) -> None:
        """Move the atoms to where the returns lie."""
        raise NotImplementedError

    def _has_ends_by_hand(self) -> bool:
        raise NotImplementedError

    def _update(self, descents: list[Descent], batch: Batch) -> tuple[Any, ...]:
        """One update. Returns a dict of its metrics, followed by its ``Findings``."""
        raise NotImplementedError

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make so many updates from the replay buffer."""
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose)
        self._replay.check_filled()
        self._take_in_foreign_rows()
        scale, normalizer = self._return_scale, self._vec_normalize_env
        if self._support is not None and scale.is_due(gradient_steps, self._replay.count_all()):
            self._fit_support()
            scale.ends = tuple(self._support.ends.tolist())  # type: ignore[assignment]
        scale.reward_unit = 1.0 if normalizer is None else float(normalizer.unnormalize_reward(np.ones(())))
        if self._replay.demonstrations is not None and isinstance(self.policy, WithMemory):
            self._replay.demonstrations.keep_memory_fresh(self.policy, self._replay.normalizer, gradient_steps)
        self._update_learning_rate(self._optimizers())
        descents = self._shortcuts.check(*self._optimizers())

        def update(batch: Batch) -> Findings:
            metrics, *findings = self._update(descents, batch)
            self._metrics.add(metrics)
            self._n_updates += 1
            return findings

        self._replay.feed(update, gradient_steps, batch_size or self.batch_size, self._annealing_remaining)
        if self.device.type == "cpu" or self._metrics.n_updates >= _UPDATES_PER_READ:
            self._log_updates()

    def add_demonstrations(
        self: SelfOffPolicy, source: Any, *, share: float | None = None, imitation: float | None = None
    ) -> SelfOffPolicy:
        """Add logged episodes, which are never overwritten. ``learn`` then takes no random warm-up.

        :param source: A Minari dataset or its local id, a replay buffer or its file (a pickle, so one that you trust), or a
            list of episodes. An episode is a list of ``(observation, action, reward, next_observation, terminated,
            truncated)``, in the environment's own units. If any step is wrong, nothing is added.
        :param share: The share of each batch that all the demonstrations keep. By default as before, and at first 0.5.
        :param imitation: How near the logged actions the policy stays. It fades as the model gathers its own experience.
            By default as before, and at first 1.
        """
        share = getattr(self._replay.demonstrations, "share", 0.5) if share is None else share
        imitation = getattr(self._replay.demonstrations, "imitation", 1.0) if imitation is None else imitation
        check_number("share", share, 0, 1, above=True)
        check_number("imitation", imitation, 0)
        batches = self._replay.add_demonstrations(read_log(source, self), share, imitation)
        for batch in batches if self.normalize_observations else ():
            observe(self.policy.preprocess, batch)  # type: ignore[arg-type]
        self._return_scale.updates_until_refit, self._is_informed, self._annealing_remaining = 0, True, 0.0
        self._had_demonstrations = True
        return self

    def learn_offline(self: SelfOffPolicy, n_updates: int) -> SelfOffPolicy:
        """Learn from the demonstrations, or without any from the replay buffer, and take no step in the environment.

        The policy stays near the logged actions: by a cloning term in SDAC (TD3+BC), and by CQL in the DQN family.
        """
        check_int("n_updates", n_updates, 0)
        self._replay.check_filled()
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose, self.tensorboard_log, type(self).__name__)
        self._is_informed, self._annealing_remaining = True, 0.0
        with training_runtime(self._wants_threads()):
            self._train_offline(n_updates)
        return self

    def _train_offline(self, n_updates: int) -> None:
        """Schedules run their course over these updates, and what is timed in steps keeps its usual pace."""
        assert isinstance(self.train_freq, TrainFreq)
        n_steps, remaining = self.train_freq.frequency, self._current_progress_remaining
        at_once, self._replay.is_offline = max(self._updates_due(n_steps * self.n_envs), 1), True
        try:
            for done in range(0, n_updates, at_once):
                self._current_progress_remaining = 1 - done / n_updates
                self.train(min(at_once, n_updates - done), self.batch_size)
                for _ in range(n_steps):
                    self._on_step()
                if (done + at_once) % _UPDATES_PER_READ < at_once or done + at_once >= n_updates:
                    self._log_updates()
                    self.logger.dump(self.num_timesteps)
        finally:
            self._current_progress_remaining, self._replay.is_offline = remaining, False

    def _log_updates(self) -> None:
        if not (n_updates := self._metrics.n_updates):
            return
        means = self._metrics.pop()
        for name, mean in means.items():
            self.logger.record(f"train/{name}", mean)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._support is not None:
            self._return_scale.log(self.logger)
            if self._has_ends_by_hand():
                self._return_scale.watch(means["clamped_mass"], n_updates)

    def dump_logs(self) -> None:
        self._log_updates()
        super().dump_logs()

    # Saving

    @property  # type: ignore[override]
    def replay_buffer(self) -> ReplayBuffer:
        if self._replay.is_deleted:
            raise AttributeError("`replay_buffer` was deleted. Load one, or set it to None for an empty one.")
        return self._replay.buffer

    @replay_buffer.setter
    def replay_buffer(self, buffer: ReplayBuffer | None) -> None:
        self._replay.replace(buffer)

    @replay_buffer.deleter
    def replay_buffer(self) -> None:
        self._replay.replace(None)
        self._replay.is_deleted = True

    def save_replay_buffer(self, path: Path) -> None:
        """Pickle the filled part of the buffer. An earlier file stays whole unless this succeeds."""
        self._replay.save(path)

    def load_replay_buffer(self, path: Path, truncate_last_traj: bool = True) -> None:
        """Load a buffer saved by this package or by SB3. It is a pickle, so load only files that you trust.

        :param truncate_last_traj: End the unfinished episodes. Pass False only if the environment is still in them.
        """
        self._replay.adopt(self._replay.read(path), self._buffer_fingerprint)
        if truncate_last_traj:
            cut_episodes(self.replay_buffer)

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        include, self._buffer_fingerprint = list(include or ()), self._replay.fingerprint() or self._buffer_fingerprint
        if "replay_buffer" in include:
            vars(self)["replay_buffer"] = self.replay_buffer
        try:
            super().save(path, exclude, include)
        finally:
            vars(self).pop("replay_buffer", None)

    def _on_load(self, changed: Iterable[str]) -> None:
        asks_to_explore = not {"exploration_initial_eps", "exploration_fraction", "burst_rate"}.isdisjoint(changed)
        self._is_informed = (self._is_informed or self._n_updates > 0) and not asks_to_explore

    def _excluded_save_params(self) -> list[str]:
        rebuilt = [
            "_replay",
            "_metrics",
            "_shortcuts",
            "_grid",
            "_support",
            "_last_masks",
            "_chooses_device",
            "_network_input",
        ]
        return [*super()._excluded_save_params(), *rebuilt]

    @classmethod
    def _upgrade(cls, data: dict[str, Any], tensors: dict[str, Any]) -> None:
        super()._upgrade(data, tensors)
        data["_return_scale"] = ReturnScale(reward_unit=data.pop("_reward_unit", 1.0))
        data["_return_scale"].updates_until_refit = data.pop("_updates_until_refit", 0)
        if (ends := tensors["policy"].get("support.ends")) is not None:
            data["_return_scale"].ends = tuple(ends.tolist())
        data["_bursts"] = data.get("_bursts") or Bursts.none()
