"""The behaviour that every algorithm here adds to SB3's."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeVar

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger

from sb3_extra.base.storing import StoringAlgorithm
from sb3_extra.common.checks import check_choice, check_number
from sb3_extra.evaluation.auto_learn import AutoLearn
from sb3_extra.evaluation.baselines import Baseline
from sb3_extra.evaluation.evaluator import Evaluator
from sb3_extra.evaluation.logs import forgive_full_disk
from sb3_extra.evaluation.report import Report
from sb3_extra.evaluation.state import UNLIMITED_STEPS, EvaluationState, Plan
from sb3_extra.fast.runtime import training_runtime

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="ExtraAlgorithm")


def callback_list(callback: MaybeCallback) -> list[BaseCallback]:
    if isinstance(callback, list):
        return list(callback)
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]


class ExtraAlgorithm(StoringAlgorithm):
    """List this before ``OffPolicyAlgorithm`` or ``OnPolicyAlgorithm`` among an algorithm's bases."""

    #: The step budget of ``learn()``.
    default_timesteps: ClassVar[int] = 100_000
    _default_log_interval: ClassVar[int] = 4

    #: The outcome of the last ``learn()``, if it was evaluated.
    report: Report | None = None
    #: Set while a run is evaluated.
    _evaluator: Evaluator | None = None
    #: What must be undone when ``learn`` ends, however it ends.
    _cleanup: contextlib.ExitStack
    _learn_arguments: dict[str, Any]

    def learn(  # type: ignore[override]
        self: SelfAlgorithm,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | Literal["auto"] | None = "auto",
        tb_log_name: str | None = None,
        reset_num_timesteps: bool | None = None,
        progress_bar: bool | None = None,
        *,
        minutes: float | None = None,
        baseline: Baseline | None = None,
        info_keywords: Sequence[str] = (),
    ) -> SelfAlgorithm:
        """Train, and return the model. With ``total_timesteps`` and none of the last three arguments, all is as in SB3.

        Otherwise the run is evaluated as it goes, and the model ends on its best policy with a ``report``, also after Ctrl-C.
        With neither steps nor minutes, it trains until the task is solved or the score stops improving, for at most
        ``default_timesteps`` more steps. Without ``total_timesteps``, the step count goes on by default.

        :param progress_bar: In an evaluated run, False hides the live line.
        :param minutes: Return the best policy within this time, scoring included. Schedules follow the time.
        :param baseline: Another model, or a function from an observation to an action, to compare the policy with.
        :param info_keywords: Keys of an episode's last ``info``, whose means are reported.
        """
        if self.env is None:
            raise ValueError("This model has no environment. Call `set_env(env)`, or pass `env=` to `load`.")
        reset = total_timesteps is not None if reset_num_timesteps is None else reset_num_timesteps
        keywords = info_keywords if isinstance(info_keywords, str) else tuple(info_keywords)
        plan = Plan(stops=total_timesteps is None and minutes is None, minutes=minutes, info_keywords=keywords)
        is_evaluated = plan != Plan() or baseline is not None
        if total_timesteps is None:
            check_number("default_timesteps", self.default_timesteps, 1)
            total_timesteps = self.default_timesteps if minutes is None else UNLIMITED_STEPS
        check_number("total_timesteps", total_timesteps, 0)
        arguments = {
            "log_interval": self._default_log_interval if log_interval == "auto" else log_interval,
            "tb_log_name": tb_log_name or type(self).__name__,
            "progress_bar": progress_bar,
        }
        state = EvaluationState(plan) if is_evaluated else None
        return self._run(state, callback, total_timesteps, reset, arguments, baseline)

    def on_exit(self, function: Callable[[BaseException | None], None]) -> None:
        """Have a function called with the error, or None, when the running ``learn`` ends. The last one added comes first."""
        self._cleanup.push(lambda _, error, __: function(error))

    def get_run_state(self) -> dict[str, Any]:
        """What :meth:`go_on` needs of the running ``learn``, beside the model's zip."""
        state = self._evaluator.state if self._evaluator else None
        return {"auto_run": state, "learn_arguments": self._learn_arguments, "total_steps": self._total_timesteps}

    def go_on(self: SelfAlgorithm, run: Mapping[str, Any], callback: MaybeCallback) -> SelfAlgorithm:
        """Train the steps that were left when :meth:`get_run_state` gave ``run``."""
        return self._run(run["auto_run"], callback, run["total_steps"] - self.num_timesteps, False, run["learn_arguments"])

    def _run(
        self: SelfAlgorithm,
        state: EvaluationState | None,
        callback: MaybeCallback,
        steps: int,
        reset: bool,
        arguments: dict[str, Any],
        baseline: Baseline | None = None,
    ) -> SelfAlgorithm:
        """``learn`` with its defaults settled, which is also where a resumed run comes in.

        :param state: Of the run's evaluator. That is the one among the callbacks, if there is one.
        """
        evaluator = next((each for each in callback_list(callback) if isinstance(each, Evaluator)), None)
        self._learn_arguments, self.report, shows_bar = arguments, None, arguments["progress_bar"]
        try:
            with training_runtime(self._wants_threads()), contextlib.ExitStack() as self._cleanup:
                if evaluator is None and state is not None:
                    evaluator = AutoLearn(state.plan, baseline, live=shows_bar)
                    self._cleanup.callback(evaluator.progress.close)
                    progress = [] if shows_bar is False else [evaluator.progress]
                    callback, shows_bar = [*progress, evaluator, *callback_list(callback)], False
                self._evaluator = evaluator
                if evaluator is not None:
                    evaluator.restart = self._start_episodes if self.resumes_mid_episode else None
                    if state is not None:
                        evaluator.set_state(state)
                arguments = arguments | {"progress_bar": bool(shows_bar), "reset_num_timesteps": reset}
                self._learn(total_timesteps=steps, callback=callback, **arguments)
        except BaseException as error:
            # The environment may be a step ahead of what was stored, so the next call starts new episodes.
            self._last_obs = None
            if not (isinstance(error, KeyboardInterrupt) and isinstance(evaluator, AutoLearn)):
                raise
            evaluator.interrupt()
            # Raising would lose the model of `model = SDAC(...).learn()`. A subclass says that a checkpoint has it.
            if type(error) is not KeyboardInterrupt or self.report is None:
                raise
        finally:
            self._evaluator = None
        self._note_environment()
        return self

    def _learn(self, **arguments: Any) -> None:
        """The training loop, with all the arguments of SB3's ``learn``."""
        super().learn(**arguments)  # type: ignore[safe-super]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if reset_num_timesteps:
            self.num_timesteps, self._episode_num, self.ep_info_buffer = 0, 0, None
            self._current_progress_remaining = 1.0
        if reset_num_timesteps or self._last_obs is None:
            self._start_episodes()
        # SB3 names TensorBoard's folder by the same flag that resets the environment, which has been done above.
        custom_logger = self._custom_logger
        if not custom_logger:
            is_first = self._evaluator is not None and self._evaluator.state.start is None and not hasattr(self, "_logger")
            self.set_logger(configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps or is_first))
        forgive_full_disk(self.logger)
        try:
            return super()._setup_learn(total_timesteps, callback, False, tb_log_name, progress_bar)
        finally:
            self._custom_logger = custom_logger

    def _wants_threads(self) -> bool:
        return False

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        check_choice("policy", policy_name, self.policy_aliases)
        return self.policy_aliases[policy_name]

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # A rollout can overshoot, and a linear learning rate must not follow it below zero.
        spent = max(num_timesteps / total_timesteps, self._evaluator.time_spent if self._evaluator else 0.0)
        self._current_progress_remaining = max(1.0 - spent, 0.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_evaluator", "_learn_arguments", "_cleanup"]
