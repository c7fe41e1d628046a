"""Where a run is evaluated: in an environment that was given for it, in a harmless copy, or in the model's own."""

import contextlib
import math
from collections.abc import Callable, Iterator

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_extra.envs.copies import second_env
from sb3_extra.envs.layers import member_view
from sb3_extra.evaluation.baselines import TRIVIAL, Baseline
from sb3_extra.evaluation.goal import Goal
from sb3_extra.evaluation.history import Evaluation
from sb3_extra.evaluation.playing import RESET_STEPS, Episode, OwnModel, Player
from sb3_extra.evaluation.snapshots import Snapshot
from sb3_extra.evaluation.state import EvaluationState
from sb3_extra.evaluation.thresholds import reward_threshold, time_limit
from sb3_extra.evaluation.units import unlogged

#: Each use of episodes has seeds of its own, so that none has had a part in choosing the policy that it judges.
TRACKING, UNSEEN, PROOF, PLAY_OFF, FINAL = range(0, 5 * 10**7, 10**7)
#: The members of a ``VecEnv`` may be different tasks, so this many of them take turns.
_MOST_MEMBERS = 8
#: A copy takes about as long as so many steps.
_COPY_STEPS = 50
#: A trivial baseline plays at least about so many steps, however short its episodes are.
_TRIVIAL_STEPS = 200


class Arena:
    """Plays the policies of a run, and counts the steps in its state. All playing is done inside ``open()``.

    :param env: An environment for evaluation alone.
    :param restart: Starts new training episodes, after the model's own environment has been played in.
    """

    player: Player

    def __init__(
        self,
        model: BaseAlgorithm,
        state: EvaluationState,
        env: VecEnv | None,
        seed: int,
        deterministic: bool,
        baseline: Baseline | None,
        restart: Callable[[], None] | None,
    ) -> None:
        assert model.env is not None
        self.model, self.state, self.deterministic = model, state, deterministic
        self.baseline, self.restart = baseline, restart
        self.env = model.wrap_env(env) if env is not None and isinstance(model, OwnModel) else env
        self.seed, self.goal = int(np.random.SeedSequence(seed).generate_state(1)[0]) % 2**30, Goal.of(model)
        self.limit = time_limit(self.env or model.env)
        # A threshold is stated for the mean return, at any cost.
        self.threshold = reward_threshold(self.env or model.env) if self.goal == Goal() else None
        last_member = 0 if member_view(model.env) is model.env else model.n_envs - 1
        self._members = sorted({round(index) for index in np.linspace(0, last_member, _MOST_MEMBERS)})
        self._copies = {index: copy for index in self._members if env is None and (copy := second_env(model.env, index))}
        #: Whether episodes are played in the model's own environment.
        self.is_shared = env is None and len(self._copies) < len(self._members)

    def close(self) -> None:
        while self._copies:
            self._copies.popitem()[1].close()

    def _envs(self, training: VecEnv) -> list[VecEnv]:
        if self.env is not None:
            return [self.env]
        if self.is_shared:
            return [member_view(training, index) for index in self._members]
        for index in self._members:
            # A callback may have changed the task since.
            if (copy := second_env(training, index)) is not None:
                self._copies[index].close()
                self._copies[index] = copy
                self.state.spent += _COPY_STEPS
        return list(self._copies.values())

    @contextlib.contextmanager
    def open(self, deadline: float = math.inf) -> Iterator[Snapshot]:
        """Gives the policy of this moment, which the model has again when the block ends."""
        model, state, training = self.model, self.state, self.model.env
        assert training is not None
        now = self._loaded = Snapshot.of(model)
        with contextlib.ExitStack() as undo:
            undo.callback(now.restore, model)
            if self.is_shared:
                undo.enter_context(unlogged(training))
            envs = self._envs(training)
            self.player = Player(model, envs, deterministic=self.deterministic, info_keywords=state.plan.info_keywords)
            self.player.deadline = deadline
            if not self.limit:
                self.player.horizon = state.horizon
            yield now
            state.spent += self.player.n_steps
        if self.is_shared and self.restart is not None:
            # Otherwise training would go on from the evaluation's seeds, and so meet the same episodes again and again.
            training.seed(int(np.random.randint(2**30)))
            self.restart()
            state.spent += RESET_STEPS * training.num_envs

    def play(self, policy: Snapshot, n_episodes: int, seeds: int, max_steps: float = math.inf) -> list[Episode]:
        if policy is not self._loaded:
            policy.restore(self.model)
            self._loaded = policy
        return self.player.play(n_episodes, self.seed + seeds, max_steps=max_steps)

    def play_baseline(self, kind: str, n_episodes: int, max_steps: float = math.inf) -> list[Episode]:
        """At least so many episodes of "random", "idle" or the user's "baseline". Those that it has played before count."""
        player, played = self.player, self.state.baselines.get(kind, [])
        if kind == "baseline" and self.baseline is None:  # A resumed run has its episodes, but not the baseline itself.
            return played
        if any(each.length != player.horizon if each.cut else each.length > player.horizon for each in played):
            played = []  # They would have been cut at another step today.
        if len(played) < n_episodes:
            seed, counted = self.seed + FINAL + len(played), player.n_steps
            actor = self.baseline if kind == "baseline" else TRIVIAL[kind](player.envs[0].action_space, seed)
            played = played + player.play(n_episodes - len(played), seed, actor, max_steps)
            player.n_steps = counted  # They belong to the final score, however early they are played.
        if played:
            self.state.baselines[kind] = played
        return played

    def play_trivial(self, kind: str, n_episodes: int) -> list[Episode]:
        """As :meth:`play_baseline` for "random" or "idle", with more episodes if they are short."""
        played = self.play_baseline(kind, n_episodes)
        steps = 1 + sum(each.length + RESET_STEPS for each in played)
        return self.play_baseline(kind, _TRIVIAL_STEPS * len(played) // steps)

    def judge(self, episodes: list[Episode], steps: int = 0, seconds: float = 0.0) -> Evaluation:
        return Evaluation.of(episodes, steps, seconds, self.goal.cvar)
