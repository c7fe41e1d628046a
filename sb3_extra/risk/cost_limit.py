"""Learn the best return whose mean episode cost is within ``cost_limit``."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from stable_baselines3.common.noise import ActionNoise

from sb3_extra.base.off_policy import ExtraOffPolicyAlgorithm, SelfOffPolicy
from sb3_extra.buffers import Step
from sb3_extra.common.parts import FieldState, Part
from sb3_extra.envs.idle import IDLE_KEY
from sb3_extra.rl.multiplier import Multiplier


@dataclass
class CostMeter(FieldState):
    """Sums the cost of each environment's episode, and picks every other episode to be played without exploring."""

    #: For each environment's running episode.
    costs: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    is_greedy: list[bool] = field(default_factory=list)

    def restart(self, n_envs: int) -> None:
        """The turns go on, or an evaluation after each episode would leave none of them greedy."""
        self.costs, self.lengths, self.is_greedy = [0.0] * n_envs, [0] * n_envs, (self.is_greedy + [False] * n_envs)[:n_envs]

    def count(self, step: Step, may_measure: bool) -> list[tuple[float, int]]:
        """The cost and the length of each greedy episode that this step ended."""
        assert step.costs is not None
        ended = []
        for index, (cost, done) in enumerate(zip(step.costs.tolist(), step.dones.tolist(), strict=True)):
            if IDLE_KEY in step.infos[index]:
                continue
            self.costs[index] += cost
            self.lengths[index] += 1
            if done:
                if self.is_greedy[index]:
                    ended.append((self.costs[index], self.lengths[index]))
                self.costs[index], self.lengths[index] = 0.0, 0
                self.is_greedy[index] = may_measure and not self.is_greedy[index]
        return ended


class ConstrainedAlgorithm(ExtraOffPolicyAlgorithm):
    """Replayed rewards become ``r - λ * cost``, so that no network or loss knows of the limit.

    The limit is for the deterministic policy, whose cost can be far from that of one that explores. So λ follows episodes
    of that policy.
    """

    policy: Any
    cost_limit: float | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._multiplier, self._cost_meter = Multiplier(), CostMeter()
        super().__init__(*args, **kwargs)

    @property
    def _uses_costs(self) -> bool:
        return self.cost_limit is not None

    def _parts(self) -> dict[str, Part]:
        return super()._parts() | {"multiplier": self._multiplier, "cost_meter": self._cost_meter}

    def _start_episodes(self) -> None:
        super()._start_episodes()
        self._cost_meter.restart(self.n_envs)

    def _act(self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int) -> tuple[np.ndarray, np.ndarray]:
        is_greedy = self._cost_meter.is_greedy
        if self.cost_limit is None or True not in is_greedy:
            return self._sample_action(learning_starts, action_noise, n_envs)
        choose = self._shortcuts.forward(self._greedy_bins)
        bins = choose(self._collector.network_input, self._collector.masks).cpu().numpy()
        actions, stored = self._grid.to_env(bins), self._grid.to_stored(bins)
        if False in is_greedy:
            others, explores = self._sample_action(learning_starts, action_noise, n_envs), np.logical_not(is_greedy)
            for own, other in zip((actions, stored), others, strict=True):
                own[explores] = other.reshape(own.shape)[explores]
        return actions, stored

    def _greedy_bins(self, obs: Any, masks: Any) -> Any:
        return self.policy.choose_bins(obs, True, masks)

    def _on_transition(self, step: Step) -> None:
        super()._on_transition(step)
        if self.cost_limit is None or step.costs is None:
            return
        if not self._cost_meter.costs:  # A loaded model may get its first limit in the middle of an episode.
            self._cost_meter.restart(self.n_envs)
        self._multiplier.see_steps(step.rewards.tolist(), step.costs.tolist())
        for cost, length in self._cost_meter.count(step, may_measure=self._n_updates > 0):
            self._multiplier.see_episode(cost, length, self.cost_limit, self.n_envs)
            self.logger.record("rollout/ep_cost_mean", self._multiplier.mean_cost)
            self.logger.record("train/cost_weight", self._multiplier.weight)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        self._replay.cost_weight = self._multiplier.weight if self._uses_costs else 0.0
        super().train(gradient_steps, batch_size)

    def learn_offline(self: SelfOffPolicy, n_updates: int) -> SelfOffPolicy:
        if self._uses_costs:
            raise ValueError(
                "`cost_limit` needs episodes of the policy, since a log doesn't show what that policy costs. Call `learn`, "
                "which begins by learning from the demonstrations."
            )
        return ExtraOffPolicyAlgorithm.learn_offline(self, n_updates)
