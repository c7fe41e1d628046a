"""The algorithm as the user sees it. This process runs the callbacks and the logger, and the workers do the learning."""

import contextlib
import dataclasses
import multiprocessing
import os
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import LinearSchedule, update_learning_rate

from sb3_extra.a3c.envs import EnvShare, check_divisible, checksums, lend
from sb3_extra.a3c.local_transport import LocalTransport
from sb3_extra.a3c.protocol import Job, Orders, Report, Steps, copy_to_cpu
from sb3_extra.a3c.ray_transport import RayTransport, import_ray
from sb3_extra.a3c.settings import OF_THE_WORKERS, A3CSettings
from sb3_extra.a3c.statistics import Statistics
from sb3_extra.a3c.store import Applier, Mirror, Store
from sb3_extra.a3c.supervisor import Supervisor
from sb3_extra.base.on_policy import PolicyGradientAlgorithm
from sb3_extra.common.checks import check_choice
from sb3_extra.common.settings import own_arguments
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.copies import is_harmless
from sb3_extra.envs.dict_obs import take_rows
from sb3_extra.envs.games import Opponent
from sb3_extra.envs.images import ImageSize
from sb3_extra.envs.layers import games, is_single, log_writers, source_of, undivided_layers
from sb3_extra.envs.masks import MaskSetting

FEWEST_WORKERS, MOST_WORKERS = 2, 4
LEARNING_RATE = LinearSchedule(1.5e-3, 3e-4, 1.0)


class A3C(PolicyGradientAlgorithm):
    """Asynchronous advantage actor-critic (arXiv 1602.01783). Arguments that are not listed are those of SB3's A2C.

    :param env: An id, a function that makes an environment, an environment to copy, or a ``VecEnv`` to divide.
    :param n_workers: By default one for each environment of a ``VecEnv``, one for an instance of your own class, and
        otherwise one for each core, from 2 to 4.
    :param backend: ``"local"`` for processes that share memory, or ``"ray"`` for Ray actors.
    :param ray_address: The cluster to join. Without it or ``RAY_ADDRESS``, a local Ray runs for the length of ``learn``.
    :param start_method: ``"fork"`` or ``"spawn"``. By default fork on Linux without a GPU.
    :param max_restarts: How often each worker may be replaced in one call of ``learn``.
    :param worker_timeout: Seconds after which a silent worker is replaced. None waits for ever.
    :param staleness_tolerance: A gradient that is this many updates old takes half a step. None never shortens one.
    :param device: Where ``predict`` runs. Workers always use the CPU.
    :param image_size: The side, or (height, width), to which pictures are shrunk. None is 84 for large ones, and False
        leaves them.
    :param opponent: In a PettingZoo game, a model or a function from an observation to an action, in place of self-play.
    :param cost_limit: Refused. SDAC and the DQN family take one.
    """

    default_timesteps: ClassVar[int] = 300_000
    _default_log_interval: ClassVar[int] = 100

    resumes_mid_episode = False

    settings_class = A3CSettings
    settings: A3CSettings
    #: Set while workers run.
    _mirror: Mirror | None = None
    _statistics: Statistics

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: AnyEnv | None,
        learning_rate: float | Schedule = LEARNING_RATE,
        n_steps: int = 32,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        ent_coef: float = 0.01,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = False,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        normalize_advantage: bool | Literal["running"] = "running",
        n_workers: int | None = None,
        backend: Literal["local", "ray"] = "local",
        ray_address: str | None = None,
        start_method: Literal["fork", "spawn"] | None = None,
        max_restarts: int = 3,
        worker_timeout: float | None = 600.0,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        normalize_observations: bool | str | None = None,
        normalize_returns: bool | None = None,
        normalize_actions: bool | None = None,
        action_masks: MaskSetting = None,
        image_size: ImageSize = None,
        opponent: Opponent = None,
        staleness_tolerance: float | None = 12.0,
        shortcuts: bool = True,
        cost_limit: None = None,
    ) -> None:
        super().__init__(own_arguments(locals()), n_steps, gae_lambda)
        if _init_setup_model:
            self._setup_model()
            self._check_can_train()

    def change_settings(self, **changes: Any) -> None:
        for name in OF_THE_WORKERS if self._mirror is not None else ():
            if name in changes and changes[name] != getattr(self.settings, name):
                raise ValueError(f"`{name}` can't change while A3C's workers run. Change it between two calls of `learn`.")
        super().change_settings(**changes)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._on_new_env()

    def _on_new_env(self) -> None:
        super()._on_new_env()
        if self.env is not None:  # It stays with the environment, which a checkpoint may hold.
            vars(self.env.unwrapped).setdefault("first_checksums", checksums(self.env))

    def _check_can_train(self) -> None:
        """What a zip need not meet to be loaded and played, on another machine or with another number of environments."""
        if self.env is not None:
            check_divisible(self.env, self._count_workers())
        if self.settings.backend == "ray":
            import_ray()
        elif self.settings.ray_address is not None:
            raise ValueError('`ray_address` has no effect without `backend="ray"`. Set that too, or leave the address out.')
        elif self.settings.start_method is not None:
            check_choice("start_method", self.settings.start_method, multiprocessing.get_all_start_methods())

    def _policy_settings(self) -> dict[str, Any]:
        settings = super()._policy_settings()
        if self.settings.use_rms_prop and "optimizer_class" not in settings:
            options = {"alpha": 0.99, "eps": self.settings.rms_prop_eps} | (settings.get("optimizer_kwargs") or {})
            settings.update(optimizer_class=th.optim.RMSprop, optimizer_kwargs=options)
        return settings

    def _count_workers(self) -> int:
        assert self.env is not None
        if self.settings.n_workers is not None:
            return self.settings.n_workers
        if not is_single(self.env):
            return 1 if undivided_layers(self.env)[-1:] == [self.env.unwrapped] else self.env.num_envs
        if source_of(self.env) is None and not is_harmless(self.env):
            return 1  # It may be a real device, which copies would all drive at once.
        n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(max(n_cores, FEWEST_WORKERS), MOST_WORKERS)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. Inside a callback, the workers go on from these parameters."""
        super().set_parameters(load_path_or_dict, exact_match, device)
        if self._mirror is not None:
            self._mirror = Mirror(self._mirror.store, self.policy)
            self._mirror.push()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mirror", "_statistics"]

    def _learn(self, total_timesteps: int, callback: Any, log_interval: int | None, **arguments: Any) -> None:  # type: ignore[override]
        self._check_can_train()
        total_timesteps, callback = self._setup_learn(total_timesteps, callback, **arguments)
        callback.on_training_start(locals(), globals())
        if self.num_timesteps < total_timesteps:
            with self._workers() as supervisor:
                self._follow(supervisor, callback, log_interval)
        callback.on_training_end()

    @contextlib.contextmanager
    def _workers(self) -> Iterator[Supervisor]:
        env, n_workers = self.env, self._count_workers()
        assert env is not None
        store, self._statistics = Store(self.policy, n_workers), Statistics(env)
        # Copies keep every change that was made to an environment, so workers make their own only where they must.
        as_made = None if source_of(env) is None or is_harmless(env) else vars(env.unwrapped)["first_checksums"]

        def make_job(index: int) -> Job:
            seed, share = int(np.random.randint(2**30)), EnvShare(env, index, n_workers, as_made)
            policy = self.policy if self.device.type == "cpu" else copy_to_cpu(self.policy)
            return Job(index, seed, share, policy, self.adapter, self._orders(self.num_timesteps))

        transport: LocalTransport | RayTransport
        if self.settings.backend == "ray":
            applier = Applier(store, copy_to_cpu(self.policy), self.settings.shortcuts)
            transport = RayTransport(applier, n_workers, self.settings.ray_address)
        else:
            transport = LocalTransport(store, self.settings.start_method)
        try:
            with lend(env), contextlib.closing(transport):
                self._mirror, supervisor = Mirror(store, self.policy), Supervisor(transport, make_job)
                for index in range(n_workers):
                    supervisor.start(index)
                yield supervisor
        finally:
            self._mirror = None

    def _orders(self, received: int) -> Orders:
        """:param received: ``num_timesteps``, plus the reported steps that the callbacks have yet to see."""
        assert self.env is not None and self._mirror is not None
        self._update_current_progress_remaining(received, self._total_timesteps)
        # Steps are counted n_envs at a time.
        last_step = self._total_timesteps + (self.num_timesteps - self._total_timesteps) % self.n_envs
        rate = float(self.lr_schedule(self._current_progress_remaining))
        settings = dataclasses.replace(self.settings, learning_rate=rate, policy_kwargs={})
        scaling = [tensor.cpu().numpy().copy() for tensor in self._mirror.scaling]
        return Orders(settings, received, last_step - received, self._statistics.get(), scaling)

    def _follow(self, supervisor: Supervisor, callback: BaseCallback, log_interval: int | None) -> None:
        """Take reports until the budget is spent or a callback says stop. To callbacks, each report is a rollout."""
        assert self.env is not None
        writers, first_update = log_writers(self.env), self._n_updates
        # The workers' pools are copies. This one is for evaluation, and for the workers of a later call.
        pools = [game.pool for game in games(self.env) if game.is_self_play]
        left_over: Steps | None = None
        staleness: list[int] = []
        while self.num_timesteps < self._total_timesteps:
            callback.on_rollout_start()
            if (message := supervisor.next_report(self.settings)) is None:
                callback.on_rollout_end()
                continue
            index, report = message
            steps = report.steps if left_over is None else Steps.join([left_over, report.steps])
            self._statistics.add(report.statistics)
            self._runner.observe(report.steps.new_obs, report.steps.rewards, self.gamma)
            orders = self._orders(self.num_timesteps + len(steps.infos))
            supervisor.transport.reply(index, orders)
            assert self._mirror is not None
            self._mirror.pull()
            self._n_updates = first_update + self._mirror.store.version()
            update_learning_rate(self.policy.optimizer, orders.settings.learning_rate)  # type: ignore[arg-type]
            for writer, row in report.monitor_rows:
                writers[writer].write_row(row)
            for pool in pools:
                pool.count_steps(len(report.steps.infos), self.policy)
            before = self.num_timesteps
            if not self._replay(steps, callback):
                return
            shown = self.num_timesteps - before
            left_over = steps.since(shown) if shown < len(steps.infos) else None
            callback.on_rollout_end()
            staleness += report.staleness
            is_due = len(staleness) >= (log_interval or self._default_log_interval)
            if is_due or self.num_timesteps >= self._total_timesteps:
                self._record(report, staleness, orders, supervisor)
                staleness.clear()
            if is_due and log_interval is not None:
                self.dump_logs(self._n_updates - first_update)

    def _replay(self, steps: Steps, callback: BaseCallback) -> bool:
        """Show the callbacks ``n_envs`` steps at a time, as SB3 does, whichever environments they come from."""
        size, (actions, clipped_actions, new_obs, rewards, dones, infos, env_indices) = self.n_envs, steps
        for start in range(0, len(infos) - size + 1, size):
            if self.num_timesteps >= self._total_timesteps:
                break
            rows = slice(start, start + size)
            step = {
                "actions": actions[rows],
                "clipped_actions": clipped_actions[rows],
                "new_obs": take_rows(new_obs, rows),
                "rewards": rewards[rows],
                "dones": dones[rows],
                "infos": infos[rows],
                "env_indices": env_indices[rows],
            }
            self.num_timesteps += size
            callback.update_locals(step)
            go_on = callback.on_step()
            self._update_info_buffer(step["infos"], step["dones"])
            if not go_on:
                return False
        return True

    def _record(self, report: Report, staleness: list[int], orders: Orders, supervisor: Supervisor) -> None:
        self._record_losses(*report.losses)
        self.logger.record("train/learning_rate", orders.settings.learning_rate)
        self.logger.record("train/staleness_mean", float(np.mean(staleness)))
        self.logger.record("train/staleness_max", max(staleness))
        self.logger.record("train/worker_restarts", supervisor.restarts.total())
