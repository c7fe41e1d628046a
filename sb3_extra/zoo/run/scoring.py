"""Score a model that is training, in an environment of its own."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.evaluation.playing import Player
from sb3_extra.zoo.run.experiment import Experiment


class Scorer:
    def __init__(self, experiment: Experiment, model: BaseAlgorithm) -> None:
        env: Any = experiment.create_envs(experiment.n_eval_envs, eval_env=True)
        self.env, self.seed = model.wrap_env(env) if isinstance(model, ExtraAlgorithm) else env, experiment.eval_seed
        self.player = Player(model, self.env, deterministic=experiment.deterministic_eval)

    def play(self, actor: Any, n_episodes: int) -> tuple[list[float], list[int]]:
        episodes = self.player.play(n_episodes, self.seed, actor)
        return [each.score for each in episodes], [each.length for each in episodes]
