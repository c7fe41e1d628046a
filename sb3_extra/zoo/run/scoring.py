"""Score a model that is training, in an environment of its own."""

import copy
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnvWrapper, unwrap_vec_normalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_extra.common.base.algorithm import ExtraAlgorithm
from sb3_extra.common.envs.layers import normalizer_statistics
from sb3_extra.common.evaluation.playing import MAX_EPISODE_STEPS, play, uses_masks
from sb3_extra.zoo.run.experiment import Experiment


class _Successes(VecEnvWrapper):
    """Gathers the ``is_success`` of each episode since the last reset, where the task reports one."""

    def reset(self) -> Any:
        self.successes: list[bool] = []
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.successes += [
            info["is_success"] for info, done in zip(infos, dones, strict=True) if done and "is_success" in info
        ]
        return obs, rewards, dones, infos


class Scorer:
    def __init__(self, experiment: Experiment, model: BaseAlgorithm) -> None:
        env: Any = experiment.create_envs(experiment.n_eval_envs, eval_env=True)
        self.env = _Successes(model.wrap_env(env) if isinstance(model, ExtraAlgorithm) else env)
        self.model, self.deterministic = model, experiment.deterministic_eval

    def play(self, actor: Any, n_episodes: int, seed: int | None = None) -> tuple[list[float], list[int]]:
        """The return and the length of each episode.

        :param actor: The model, or a baseline in its place.
        """
        training, env = self.model.get_env(), self.env
        assert training is not None
        if (normalizer := unwrap_vec_normalize(training)) is not None:
            vars(unwrap_vec_normalize(env)).update(normalizer_statistics(normalizer))
        if env.unwrapped.has_attr("obs_rms"):  # Gymnasium's NormalizeObservation.
            env.unwrapped.env_method("set_wrapper_attr", "obs_rms", copy.deepcopy(training.unwrapped.get_attr("obs_rms")[0]))
            env.unwrapped.env_method("set_wrapper_attr", "update_running_mean", False)
        if seed is not None:
            env.seed(seed % 2**31)
        masked = uses_masks(self.model, env)
        return play(actor, env, n_episodes, self.deterministic, use_masks=masked, max_steps=MAX_EPISODE_STEPS)
