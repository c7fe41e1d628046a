"""The distribution of a policy's return: to calibrate on real episodes, to read, and to draw."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_extra.common.checks import check_int
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.envs.copies import second_env
from sb3_extra.evaluation.playing import Player
from sb3_extra.evaluation.units import unlogged
from sb3_extra.fast.runtime import training_runtime
from sb3_extra.nets.predicting import to_batch
from sb3_extra.risk.cost_limit import ConstrainedAlgorithm
from sb3_extra.rl.calibration import Calibration
from sb3_extra.rl.returns import discounted_sums
from sb3_extra.rl.risk import on_atoms, quantiles_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The plot's axis leaves out this share of the mass at each end.
_UNSEEN = 0.001
_RAW = "pass `raw=True` for the critic's own estimate."


class _View(NamedTuple):
    """The critic's answer for a batch, in the task's units: (B, K) probabilities of ``atoms``, or without those quantiles."""

    atoms: np.ndarray | None
    outputs: np.ndarray
    features: np.ndarray

    def means(self) -> np.ndarray:
        return self.outputs.mean(1) if self.atoms is None else self.outputs @ self.atoms

    def inputs(self) -> np.ndarray:
        """What a calibration goes by. The last column is the mean."""
        return np.column_stack([self.features, self.means()])

    def distribution(self) -> tuple[np.ndarray, np.ndarray]:
        return on_atoms(self.outputs) if self.atoms is None else (self.atoms, self.outputs)


class DistributionalAlgorithm(ConstrainedAlgorithm):
    """A subclass says what its critic predicts in ``_critic_outputs``, and what to draw beside it in ``_choices``."""

    cvar: float
    _calibration: Calibration | None = None
    #: The ``_policy_stamp`` of the policy that was calibrated.
    _calibrated_for: list[float]

    def _critic_outputs(self, obs: Any, bins: th.Tensor, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        """(B, K) probabilities of the support's atoms, or without a support quantiles, and the features (B, any)."""
        raise NotImplementedError

    def _choices(self, obs: Any, masks: th.Tensor | None) -> tuple[str, th.Tensor]:
        """What the policy chooses by: its name, and (B, n, m) heights."""
        raise NotImplementedError

    def _read(self, observation: Any, state: Any, episode_start: Any, action_masks: Any) -> tuple[Any, Any, bool, Any]:
        """The networks' input and masks, whether they are of several observations, and the next state."""
        observation, masks = self.adapter.read(observation, action_masks)
        obs, several = to_batch(self.policy, observation)
        obs, state = self.policy.in_context(obs, state, episode_start)
        return obs, None if masks is None else th.as_tensor(masks, device=self.device), several, state

    def _view(self, obs: Any, bins: th.Tensor, masks: th.Tensor | None) -> _View:
        outputs, features = (part.cpu().numpy() for part in self._critic_outputs(obs, bins, masks))
        unit = self._return_scale.reward_unit
        if self._support is None:
            return _View(None, outputs * unit, features)
        return _View(self._support.atoms.cpu().numpy() * unit, outputs, features)

    @th.no_grad()
    def return_distribution(
        self,
        observation: Any,
        action: Any = None,
        *,
        raw: bool = False,
        state: Any = None,
        episode_start: Any = None,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The deterministic policy's discounted returns (K,) in the task's units, and their chances, (K,) or (batch, K).

        It needs :meth:`calibrate` first. The last three arguments are those of ``predict``.

        :param action: The first action, as the environment takes it. One that isn't the policy's own needs ``raw``.
        :param raw: Give the critic's own estimate, without calibration. It holds the exploration, bonuses, penalties and
            pessimism of training, so its quantiles can be far from the real ones.
        """
        obs, masks, several, _ = self._read(observation, state, episode_start, action_masks)
        best = self.policy.choose_bins(obs, True, masks)
        bins = best if action is None else self._bins_of(action, best)
        view = self._view(obs, bins, masks)
        if raw:
            atoms, probabilities = view.distribution()
        elif (calibration := self._current_calibration()) is None:
            cause = "has not been calibrated" if self._calibration is None else "has changed since it was calibrated"
            raise ValueError(f"The policy {cause}, and a critic alone gets the tails wrong. Call `calibrate()`, or {_RAW}")
        elif (bins - best).abs().max() > 1e-3:
            raise ValueError(f"`calibrate` measured only the policy's own action. Leave `action` out, or {_RAW}")
        else:
            atoms, probabilities = on_atoms(view.means()[:, None] + calibration(view.inputs()))
        return atoms, probabilities if several else probabilities[0]

    def _bins_of(self, action: Any, like: th.Tensor) -> th.Tensor:
        bins = self.adapter.actions.nearest(action) if self.adapter.actions.is_needed else None
        if np.size(action if bins is None else bins) not in (like.numel(), like.shape[1]):
            raise ValueError(
                f"`action` must be one of {self.adapter.actions.own_space}, or one for each observation. Got {action!r}."
            )
        return th.as_tensor(self._grid.nearest(action) if bins is None else bins, device=like.device).expand_as(like)

    def _policy_stamp(self) -> list[float]:
        """Numbers that change with anything that changes the policy's discounted returns."""
        groups = self.policy.parameters(), self.policy.preprocess.state_dict().values()
        sums = [sum(float(tensor.detach().cpu().double().abs().sum()) for tensor in group) for group in groups]
        return [*sums, self.gamma, self.cvar]

    def _current_calibration(self) -> Calibration | None:
        is_current = self._calibration is not None and np.allclose(self._calibrated_for, self._policy_stamp(), 1e-12, 0)
        return self._calibration if is_current else None

    def calibrate(self, n_episodes: int = 1000, env: AnyEnv | None = None, seed: int = 0) -> None:
        """Play the deterministic policy, and make ``return_distribution`` agree with the returns that it really gets.

        The policy doesn't change. The correction is saved with the model, and holds until the model learns again.

        :param env: Where to play, wrapped as in training. By default, a copy of the model's environment where that is
            known to be harmless, and otherwise that environment itself, whose running episodes then end.
        """
        check_int("n_episodes", n_episodes, 1)
        with contextlib.ExitStack() as cleanup:
            if env is not None:
                venv = self.wrap_env(env)
            elif self.env is None:
                raise ValueError("The model has no environment. Pass one to play in as `env=`.")
            elif (copy := second_env(self.env)) is not None:
                venv = cleanup.enter_context(contextlib.closing(copy))
            else:
                if self._last_obs is not None:
                    cleanup.callback(self._start_episodes)
                cleanup.enter_context(unlogged(venv := self.env))
            cleanup.enter_context(training_runtime(self._wants_threads()))
            rollouts = _Rollouts(venv, self._act_and_view, self.gamma, has_true_mean=not self._multiplier.weight)
            player = Player(self, rollouts)
            rollouts.horizon = player.horizon
            player.play(n_episodes, seed, actor=rollouts)
            self._calibration = Calibration.fit(*map(np.concatenate, zip(*rollouts.episodes, strict=True)))
        self._calibrated_for = self._policy_stamp()

    @th.no_grad()
    def _act_and_view(self, observation: Any, state: Any, episode_start: Any, masks: Any) -> tuple[np.ndarray, Any, _View]:
        """The deterministic actions, the next state, and the critic's answer for those actions."""
        obs, masks, _, state = self._read(observation, state, episode_start, masks)
        bins = self.policy.choose_bins(obs, True, masks)
        return self._grid.to_env(bins.cpu().numpy()), state, self._view(obs, bins, masks)

    @th.no_grad()
    def plot_distributions(self, observation: Any, path: Any = None, **arguments: Any) -> "Figure":
        """Draw the return's distribution and the policy's choice at one observation, and save it if there is a ``path``.

        The distribution is the calibrated one if there is one, and otherwise the critic's, as its title then says.

        :param arguments: Those of :meth:`return_distribution`.
        """
        is_raw = arguments.setdefault("raw", self._current_calibration() is None)
        atoms, pmf = self.return_distribution(observation, **arguments)
        if pmf.size > len(atoms):
            raise ValueError(f"The plot shows one observation, and this is a batch of {len(pmf)}. Pass one of them.")
        obs, masks, *_ = self._read(observation, *map(arguments.get, ("state", "episode_start", "action_masks")))
        name, heights = self._choices(obs, masks)
        values: Any = [row for grid in self.adapter.actions.grids.values() for row in grid.values]
        values = values if self.adapter.actions.is_needed else self._grid.values
        choices = [
            (row[:size], height[:size])
            for row, height, size in zip(values, heights[0].cpu().numpy(), self._grid.sizes, strict=True)
        ]
        figure = _plot(atoms, pmf.ravel(), "The critic's estimate, not calibrated" if is_raw else "Return", name, choices)
        if path is not None:
            figure.savefig(path)
        return figure


class _Rollouts(VecEnvWrapper):
    """Both the actor and the environment of a ``Player``. It keeps each environment's first episode after a reset.

    :param has_true_mean: Whether the critic's mean can stand for what would have followed a time limit.
    """

    horizon: int

    def __init__(self, venv: VecEnv, act: Callable[..., tuple[Any, Any, _View]], gamma: float, has_true_mean: bool) -> None:
        super().__init__(venv)
        self.act, self.gamma, self.has_true_mean = act, gamma, has_true_mean
        #: For each step of each episode: the calibration's inputs, the critic's error, and whether it was the first.
        self.episodes: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def reset(self) -> Any:
        self.running: dict[int, list[Any]] = {index: [] for index in range(self.num_envs)}
        return self.venv.reset()

    def predict(self, observation: Any, state: Any, episode_start: Any, deterministic: bool, action_masks: Any = None) -> Any:
        actions, state, view = self.act(observation, state, episode_start, action_masks)
        self.inputs = view.inputs()
        return actions, state

    def step_wait(self) -> VecEnvStepReturn:
        outcome = _, rewards, dones, infos = self.venv.step_wait()
        for index, steps in list(self.running.items()):
            steps.append((self.inputs[index], float(rewards[index])))
            if dones[index] or len(steps) >= self.horizon:
                self._keep(self.running.pop(index), not dones[index] or infos[index].get("TimeLimit.truncated", False))
        return outcome

    def _keep(self, steps: list[Any], is_cut: bool) -> None:
        inputs, rewards = map(np.array, zip(*steps, strict=True))
        if is_cut and not self.has_true_mean:
            raise ValueError(
                "An episode reached its time limit, and under `cost_limit` the critic can't say what reward would have "
                "followed. `calibrate` then needs episodes that terminate."
            )
        if is_cut:  # A time limit is no part of the task.
            rewards[-1] = inputs[-1, -1]
        returns = discounted_sums(rewards, np.full(len(rewards), self.gamma))
        self.episodes.append((inputs, returns - inputs[:, -1], np.arange(len(rewards)) == 0))


def _plot(atoms: np.ndarray, pmf: np.ndarray, title: str, name: str, choices: list[tuple[np.ndarray, np.ndarray]]) -> "Figure":
    """A figure that belongs to no window, so it works without a display."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    spacing, ((low, high),) = atoms[1] - atoms[0], quantiles_of(atoms, pmf[None], np.array([_UNSEEN, 1 - _UNSEEN]))
    left.bar(atoms, pmf, width=spacing)
    left.axvline(atoms @ pmf, color="black", linestyle="--", label=f"mean {atoms @ pmf:.4g}")
    left.set(title=title, xlabel="discounted return", ylabel="probability")
    left.set_xlim(low - spacing, high + spacing)
    left.legend()
    for dimension, (values, heights) in enumerate(choices):
        right.plot(values.astype(float), heights, marker=".", label=f"dimension {dimension}")
    right.set(title="Policy", xlabel="action", ylabel=name)
    if name == "probability":
        right.set_ylim(bottom=0)
    if 1 < len(choices) <= 10:
        right.legend()
    return figure
