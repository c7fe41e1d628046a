"""The loop that SDAC and the DQN family share: collect, store, replay."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import MaybeCallback, RolloutReturn, Schedule, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import configure_logger, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.base.experience import ExperienceAlgorithm
from sb3_extra.buffers import Batch, Step, TransitionBuffer
from sb3_extra.buffers.tools import check_memory, cut_episodes
from sb3_extra.common.checks import check_int, check_number
from sb3_extra.common.parts import Part
from sb3_extra.envs.action_grid import ActionGrid
from sb3_extra.envs.finite import FiniteGuard
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.exploration.holds import Holds
from sb3_extra.fast.descent import Descent
from sb3_extra.fast.runtime import training_runtime, wants_a_gpu, wants_threads
from sb3_extra.fast.shortcuts import Shortcuts
from sb3_extra.logged.reading import LogForm, read_log
from sb3_extra.nets.grid_policy import GridPolicy
from sb3_extra.nets.obs_scaler import observe
from sb3_extra.nets.recurrent import WithMemory
from sb3_extra.rl.return_scale import ReturnScale
from sb3_extra.rl.support import Support
from sb3_extra.training.buffer_plan import BufferPlan
from sb3_extra.training.collector import Collector
from sb3_extra.training.horizon import Horizon
from sb3_extra.training.learner import Learner, UpdateResult
from sb3_extra.training.replay import Replay, reward_unit
from sb3_extra.training.settings import OffPolicySettings

# Reading metrics from a GPU waits for it, so there it is done for the log, and otherwise after this many updates.
_UPDATES_PER_READ = 1000
_MOST_UPDATES_FOR_WARM_UP = 1000

SelfOffPolicy = TypeVar("SelfOffPolicy", bound="ExtraOffPolicyAlgorithm")


def _acts_at_rollout_start(callback: BaseCallback) -> bool:
    """Whether a callback may give the policy other layers or hooks there. One of ours says that it never does."""
    if getattr(callback, "keeps_the_layers", False):
        return False
    if type(callback) is CallbackList:
        return any(map(_acts_at_rollout_start, callback.callbacks))
    own = type(callback)._on_rollout_start, type(callback).on_rollout_start
    return own != (BaseCallback._on_rollout_start, BaseCallback.on_rollout_start)


class ExtraOffPolicyAlgorithm(ExperienceAlgorithm):
    """SB3's off-policy loop with a lean step, and without its ways of losing or inventing a transition.

    It wires the collector, the replay and the learner. A subclass says how to act in ``_sample_action``, and how to learn
    from a batch in ``_update``.
    """

    #: With ``gradient_steps=None``, one update is made for so many transitions, however many environments there are.
    _steps_per_update: int = 2

    settings_class = OffPolicySettings
    settings: OffPolicySettings
    #: ``_annealing_remaining`` takes at least so many steps to fall to 0.
    min_anneal_steps: int = 0

    _grid: ActionGrid
    #: The atoms, if the critic has any.
    _support: Support | None
    #: The remaining progress as exploration and priorities see it. Going on with a run never raises it.
    _annealing_remaining = 1.0
    #: Whether the policy comes from a file or from logged data, so that ``learn`` doesn't begin with random actions.
    _is_informed = False
    #: The widths that the policy was built with, so that a zip doesn't depend on today's default.
    _net_arch: Any = None
    #: Whether the recordings have been compared with the policy since a callback could last change it.
    _is_checked = False
    #: The settings that were left out, and so follow the horizon.
    _following: Sequence[str] = ()

    def __init__(self, *args: Any, device: Any = "auto", **kwargs: Any) -> None:
        self._collector, self._replay, self._learner, self._horizon = Collector(), Replay(), Learner(), Horizon()
        self._holds, self._return_scale, self._chooses_device = Holds(), ReturnScale(), device == "auto"
        super().__init__(*args, device=device, **kwargs)

    def _parts(self) -> dict[str, Part]:
        parts: dict[str, Part] = {"collector": self._collector, "replay": self._replay, "learner": self._learner}
        return super()._parts() | parts | {"holds": self._holds, "return_scale": self._return_scale, "horizon": self._horizon}

    @property
    def _uses_costs(self) -> bool:
        """Whether each step's ``info["cost"]`` is stored."""
        return False

    @property
    def _follows_returns(self) -> bool:
        """Whether ``_fit_support`` is called now and then."""
        return self._support is not None

    def _check_settings(self) -> None:
        super()._check_settings()
        settings, has_memory = self.settings, issubclass(self.policy_class, WithMemory)
        if settings.train_freq.unit == TrainFrequencyUnit.EPISODE and self.n_envs > 1:
            raise ValueError("A `train_freq` in episodes needs a single environment. Give it in steps.")
        settings.refuse_unused(has_memory, 'a policy such as "MlpLstmPolicy"', "sequence_length", "burn_in")
        if issubclass(cls := settings.replay_buffer_class or TransitionBuffer, TransitionBuffer):
            return
        for is_needed, need in (
            (has_memory, "A policy with memory replays sequences"),
            (self.adapter.uses_masks, "The environment has action masks"),
            (self._uses_costs, "`cost_limit` needs each step's cost"),
        ):
            if is_needed:
                raise ValueError(f"{need}, which {cls.__name__} can't store. Leave `replay_buffer_class` out.")

    def _setup_model(self) -> None:
        self._resolve_settings()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        arguments = self._network_arguments()
        for name in arguments.keys() & self.policy_kwargs.keys():
            raise ValueError(f"`{name}` is an argument of {type(self).__name__} itself. Move it out of `policy_kwargs`.")
        arguments |= self._policy_arguments()
        if self._net_arch is not None:
            arguments.setdefault("net_arch", self._net_arch)
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        if self._chooses_device and not wants_a_gpu(self.policy, self.batch_size):
            self.device = th.device("cpu")
        self.policy.to(self.device)
        self._net_arch, self._support = getattr(self.policy, "net_arch", None), getattr(self.policy, "support", None)
        # A policy that was written for SB3's DQN has no grid.
        self._grid = getattr(self.policy, "grid", None) or ActionGrid(self.action_space).to(self.device)
        self._forget_recordings()
        self._on_new_env()
        if (saved := vars(self).pop("replay_buffer", None)) is not None:
            self._replay.adopt(saved, "The zip's `replay_buffer`")

    def _forget_recordings(self) -> None:
        self._shortcuts, self._is_checked = Shortcuts(self.policy, self.settings.shortcuts, self.settings.compile), False
        if isinstance(self.policy, GridPolicy):
            self.policy.use_shortcuts(self.settings.shortcuts)

    def _horizon_defaults(self) -> dict[str, Any]:
        """The values that the episodes so far ask for, of the settings that may follow them."""
        raise NotImplementedError

    def change_settings(self, **changes: Any) -> None:
        super().change_settings(**changes)
        self._stop_following(changes)

    def _stop_following(self, given: Iterable[str]) -> None:
        self._following = [name for name in self._following if name not in given]

    def _on_settings_changed(self, names: set[str]) -> None:
        super()._on_settings_changed(names)
        self._collector.reads_costs = self._uses_costs
        if names & {"gamma", "n_steps", "cut_returns", "favor_recent", "priority_beta", "sequence_length", "burn_in"}:
            self._replay.follow(self._buffer_plan())
        if names & {"shortcuts", "compile", "cvar"}:
            self._forget_recordings()
            self._shortcuts.check(*self._optimizers())  # A callback may have done this in the middle of a rollout.
        if names & {"gamma", "n_steps"}:
            self._return_scale.updates_until_refit = 0

    def _buffer_plan(self) -> BufferPlan:
        memory_size = self.policy.memory.state_size if isinstance(self.policy, WithMemory) else None
        stored = self.observation_space, self._stored_action_space()
        return BufferPlan(self.settings, *stored, self.device, self.env, self.n_envs, memory_size, self.adapter)

    def _network_arguments(self) -> dict[str, Any]:
        """The model's own settings that its policy must be built with."""
        raise NotImplementedError

    def _stored_action_space(self) -> spaces.Space:
        return self.action_space

    def _on_new_env(self) -> None:
        self._check_settings()
        if isinstance(self.action_noise, VectorizedActionNoise) and self.action_noise.n_envs != self.n_envs:
            self.action_noise = self.action_noise.base_noise  # SB3 makes a copy for each environment again.
        self._collector.env = self._collector.masks = None
        if not self._replay.n_stored:
            self._replay.replace(None)
        self._replay.follow(self._buffer_plan())
        if self.env is not None:
            _ = self._replay.buffer  # So that a wrong `replay_buffer_kwargs` shows at once.

    def _wants_threads(self) -> bool:
        return wants_threads(self.policy, self.batch_size)

    # Collecting

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        planned, self._is_checked, self._collector.env = self._total_timesteps, False, None
        total_timesteps, callback = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)
        # A resumed run keeps its plan.
        if (reset_num_timesteps or total_timesteps != planned) and total_timesteps > self.num_timesteps:
            self._learner.remaining_at_start = 1 - self.num_timesteps / total_timesteps
        return total_timesteps, callback

    def _learn(self, total_timesteps: int, callback: Any, log_interval: int | None, **arguments: Any) -> None:  # type: ignore[override]
        check_memory(self.replay_buffer, total_timesteps)
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **arguments)
        if arguments["reset_num_timesteps"] and not self._is_informed:
            self._annealing_remaining = 1.0
        self._take_in_foreign_rows()
        if self._replay.had_demonstrations and self._replay.demonstrations is None:
            self._replay.had_demonstrations = False
            warnings.warn(
                "This model learnt from demonstrations, which a zip doesn't hold, so it goes on with its own steps alone. To "
                "keep them in its batches, call `add_demonstrations` again.",
                stacklevel=4,
            )
        if self._replay.demonstrations is not None and not self._n_updates:
            self._train_offline(int(min(self.learning_starts, total_timesteps, _MOST_UPDATES_FOR_WARM_UP)))
        callback.on_training_start(locals() | arguments, globals())
        assert self.env is not None and isinstance(self.train_freq, TrainFreq)
        while self.num_timesteps < total_timesteps:
            random_until = 0 if self._is_informed else self.learning_starts
            rollout = self.collect_rollouts(
                self.env, callback, self.train_freq, self.replay_buffer, self.action_noise, random_until, log_interval
            )
            if not rollout.continue_training:
                break
            if self._has_enough_data() and (n_updates := self._updates_due(rollout.episode_timesteps)) > 0:
                self.train(gradient_steps=n_updates, batch_size=self.batch_size)
                self._is_checked = not _acts_at_rollout_start(callback)
        self._is_checked = False
        self._log_updates()
        callback.on_training_end()

    def _has_enough_data(self) -> bool:
        replay = self._replay
        if replay.demonstrations is not None:
            return True
        # A loaded model's step count goes on, but its buffer starts empty.
        is_refilling = self._evaluator is not None and replay.n_stored <= self.learning_starts and not replay.buffer.full
        return self.num_timesteps > self.learning_starts and not is_refilling and replay.can_sample()

    def _updates_due(self, n_collected: int) -> int:
        if self.gradient_steps is None:
            return self.num_timesteps // self._steps_per_update - (self.num_timesteps - n_collected) // self._steps_per_update
        return n_collected if self.gradient_steps < 0 else self.gradient_steps

    def _start_episodes(self) -> None:
        memory = self.policy.memory.blank(self.n_envs) if isinstance(self.policy, WithMemory) else None
        self._collector.set_state({"memory": memory})
        self._horizon.running = []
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
        if not self._is_checked:
            self._shortcuts.check(*self._optimizers())
        self._is_checked, collector = False, self._collector
        if env is not collector.env:
            guard = FiniteGuard(env, self._vec_normalize_env)
            collector.attach(env, guard, self._replay.normalizer, self.adapter, self._uses_costs)
        recall = None if collector.memory is None else self._recall
        n_envs, counts_steps = env.num_envs, train_freq.unit == TrainFrequencyUnit.STEP
        num_collected_steps, num_collected_episodes, continue_training = 0, 0, True
        callback.update_locals(locals())
        while continue_training and (num_collected_steps if counts_steps else num_collected_episodes) < train_freq.frequency:
            collector.look(self._last_obs, recall)
            actions, buffer_actions = self._act(learning_starts, action_noise, n_envs)
            new_obs, rewards, dones, infos = collector.guard.step(actions, self.num_timesteps + n_envs)
            self.num_timesteps += n_envs
            num_collected_steps += 1
            callback.update_locals(
                {
                    "actions": actions,
                    "buffer_actions": buffer_actions,
                    "new_obs": new_obs,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                    "num_collected_steps": num_collected_steps,
                    "num_collected_episodes": num_collected_episodes,
                }
            )
            # The step has happened, so it is stored even when a callback stops the run.
            continue_training = bool(callback.on_step())
            self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            if self._current_progress_remaining < self._annealing_remaining:
                lowest = self._annealing_remaining - n_envs / (self.min_anneal_steps or 1)
                self._annealing_remaining = max(self._current_progress_remaining, lowest)
            self._on_step()
            self._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0].tolist():
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if n_envs > 1 else {}))
                if IDLE_KEY in infos[index]:
                    continue
                num_collected_episodes += 1
                self._episode_num += 1
                if log_interval and self._episode_num % log_interval == 0:
                    self.dump_logs()
        self._feed_scaler(self._replay.new_observations())
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * n_envs, num_collected_episodes, continue_training)

    def _recall(self, sequences: Any) -> Any:
        assert isinstance(self.policy, WithMemory)
        return self._shortcuts.forward(self.policy.recall, self.policy.collecting_network)(sequences)

    def _act(self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the environments, and as they are stored."""
        return self._sample_action(learning_starts, action_noise, n_envs)

    def _with_bursts(self, choose: Callable[[], np.ndarray], warming_up: bool) -> np.ndarray:
        """The bins to collect with: those of ``choose``, or a burst's. The warm-up is all bursts.

        The caller has moved ``_holds`` on to this step.
        """
        if not (rate := self.settings.burst_rate):
            return choose()
        rate = 1.0 if warming_up else rate * self._annealing_remaining
        return self._holds.with_bursts(choose, self._grid, rate, self._collector.masks)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        obs, raw_obs, normalizer = self._last_obs, new_obs, self._replay.normalizer
        if normalizer is not None:
            obs, raw_obs, reward = self._last_original_obs, normalizer.get_original_obs(), normalizer.old_reward
        step = self._collector.advance(obs, buffer_action, raw_obs, reward, dones, infos)
        self._collector.store(step, replay_buffer)
        self._last_obs, self._last_original_obs = new_obs, raw_obs
        self._on_transition(step)

    def _on_transition(self, step: Step) -> None:
        """Called with each step once it is stored."""
        if self._following and self._horizon.count(step):
            found = {name: value for name, value in self._horizon_defaults().items() if name in self._following}
            if any(value != vars(self.settings)[name] for name, value in found.items()):
                super().change_settings(**found)

    def _feed_scaler(self, batches: Iterator[Any]) -> None:
        for batch in batches if self.settings.normalize_observations else ():
            observe(self.policy.preprocess, batch)  # type: ignore[arg-type]

    def _take_in_foreign_rows(self) -> None:
        """Transitions that were loaded or added by hand are scaled like any others."""
        if self._replay.has_new_rows():
            self._feed_scaler(self._replay.new_observations())
            self._return_scale.updates_until_refit = 0

    # Learning

    def _optimizers(self) -> list[th.optim.Optimizer]:
        raise NotImplementedError

    def _rate_of(self, learning_rate: float | Schedule) -> float:
        return self._learner.rate(learning_rate, self._current_progress_remaining, self.num_timesteps)

    def _update_learning_rate(self, optimizers: list[th.optim.Optimizer] | th.optim.Optimizer) -> None:
        self.logger.record("train/learning_rate", rate := self._rate_of(self.lr_schedule))
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            update_learning_rate(optimizer, rate)

    def _fit_support(self) -> None:
        """Move the atoms to where the returns lie."""
        raise NotImplementedError

    def _has_ends_by_hand(self) -> bool:
        raise NotImplementedError

    def _update(self, descents: list[Descent], batch: Batch) -> UpdateResult:
        """One update, from a batch of arrays or tensors."""
        raise NotImplementedError

    def _counted_update(self, descents: list[Descent], batch: Batch) -> UpdateResult:
        result = self._update(descents, batch)
        self._learner.note(result.metrics)
        self._n_updates += 1
        return result

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """Make so many updates from the replay buffer."""
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose)
        replay, scale, optimizers = self._replay, self._return_scale, self._optimizers()
        replay.check_filled()
        self._take_in_foreign_rows()
        if self._follows_returns and scale.is_due(gradient_steps, replay.count_all()):
            self._fit_support()
            if self._support is not None:
                scale.ends = tuple(self._support.ends.tolist())  # type: ignore[assignment]
        scale.reward_unit = reward_unit(self._vec_normalize_env)
        if replay.demonstrations is not None and isinstance(self.policy, WithMemory):
            replay.demonstrations.keep_memory_fresh(self.policy, replay.normalizer, gradient_steps)
        self._update_learning_rate(optimizers)
        update = partial(self._counted_update, self._shortcuts.check(*optimizers))
        replay.feed(update, gradient_steps, batch_size or self.batch_size, self._annealing_remaining)
        if self.device.type == "cpu" or self._learner.n_unread >= _UPDATES_PER_READ:
            self._log_updates()

    def add_demonstrations(
        self: SelfOffPolicy,
        source: Any,
        *,
        share: float | None = None,
        imitation: float | None = None,
        allow_pickle: bool = False,
    ) -> SelfOffPolicy:
        """Add logged episodes, which are never overwritten. ``learn`` then takes no random warm-up.

        :param source: Arrays in D4RL's names (a dictionary, a DataFrame, or an .npz, .hdf5 or .csv file), a Minari dataset or
            its local id or episodes, a replay buffer or its file, or a list of steps or of episodes. A step is ``(observation,
            action, reward, next_observation, terminated, truncated)`` in the environment's own units, and may end with its
            ``info``. If any step is wrong, nothing is added.
        :param allow_pickle: Let a replay buffer's file run any code.
        :param share: The share of each batch that all the demonstrations keep. By default as before, and at first 0.5.
        :param imitation: How near the logged actions the policy stays. It fades as the model gathers its own experience.
            By default as before, and at first 1.
        """
        earlier = self._replay.demonstrations
        share = (earlier.share if earlier else 0.5) if share is None else share
        imitation = (earlier.imitation if earlier else 1.0) if imitation is None else imitation
        check_number("share", share, 0, 1, above=True)
        check_number("imitation", imitation, 0)
        if self.env is None and (statistics := self.get_statistics()) and not statistics.is_blank:
            raise ValueError(
                "The model was trained under a normalising wrapper, which must scale the log too. Pass `env` to `load`."
            )
        replay, ignores_masks = self._replay, self.action_masks is False
        spaces_used = self.observation_space, self.adapter, self._grid, replay.plan.action_space
        form = LogForm(self.env, *spaces_used, replay.normalizer, ignores_masks, self._uses_costs)
        self._feed_scaler(replay.add_demonstrations(read_log(source, form, allow_pickle), share, imitation))
        self._return_scale.updates_until_refit, self._is_informed, self._annealing_remaining = 0, True, 0.0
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
        at_start, self._learner.remaining_at_start = self._learner.remaining_at_start, 1.0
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
            self._learner.remaining_at_start = at_start

    def _log_updates(self) -> None:
        if not (n_updates := self._learner.n_unread):
            return
        means, logger = self._learner.read_metrics(), self.logger
        for name, mean in means.items():
            logger.record(f"train/{name}", mean)
        logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self._support is not None:
            self._return_scale.log(logger)
            if self._has_ends_by_hand():
                self._return_scale.watch(means["clamped_mass"], n_updates)

    def dump_logs(self) -> None:
        self._log_updates()
        super().dump_logs()

    # Saving

    def _on_load(self, changed: Mapping[str, Any]) -> None:
        super()._on_load(changed)
        self._stop_following(changed)
        asks_to_explore = not {"exploration_initial_eps", "exploration_fraction", "burst_rate"}.isdisjoint(changed)
        self._is_informed = (self._is_informed or self._n_updates > 0) and not asks_to_explore

    def _excluded_save_params(self) -> list[str]:
        rebuilt = ["_shortcuts", "_grid", "_support", "_chooses_device", "_is_checked"]
        return [*super()._excluded_save_params(), *rebuilt]
