"""Small runs that between them name every class that a file can name. Stored files name this module's classes too."""

import json
import shutil
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_extra
from sb3_extra.saving.migrations import FORMAT_VERSION
from tests.logged.helpers import play

VECTOR, IMAGE = spaces.Box(-1, 1, (3,), np.float32), spaces.Box(0, 255, (6, 6, 1), np.uint8)
STEPS = 48


class Noise(gym.Env):
    def __init__(self, observation_space=VECTOR, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)
        self.render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        self.age += 1
        return self.observe(), float(self.np_random.normal()), False, self.age >= 5, {}

    def render(self):
        return self.np_random.integers(256, size=(8, 8, 3), dtype=np.uint8)


class Masked(Noise):
    def action_masks(self):
        return np.arange(3) != self.age % 3


def continuous():
    return Noise(action_space=spaces.Box(-2, 2, (2,), np.float32))


def frames():
    return VecFrameStack(make_vec_env(lambda: sb3_extra.RenderedPixels(Noise(), 8)), 2)


def parts():
    return Noise(spaces.Dict(vector=VECTOR, image=IMAGE, choice=spaces.Discrete(3)), spaces.MultiDiscrete([2, 3]))


def pixels():
    return Noise(IMAGE)


def normalized():
    return VecNormalize(make_vec_env(continuous, 2))


def bits():
    return BitFlippingEnv(3, continuous=True)


SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 4}}
SMALL_PARTS = {"features_extractor_kwargs": {"cnn_output_dim": 4}}
#: The algorithm, its policy, its environment and its settings.
RUNS = {
    "sdac_defaults": ("SDAC", "MlpPolicy", continuous, {}),
    "sdac_switches": (
        "SDAC",
        "MlpPolicy",
        normalized,
        {
            "layer_norm": True,
            "burst_rate": 0.3,
            "prioritized_replay": True,
            "reward_scale": "max_reward",
            "normalize_observations": "range",
            "action_noise": sb3_extra.DecayingActionNoise(np.zeros(2), 0.3, 0.1, 100),
            "learning_rate": LinearSchedule(1e-2, 1e-3, 1),
            "policy_kwargs": {"activation_fn": "softmax"},
        },
    ),
    "sdac_hindsight": ("SDAC", "MultiInputPolicy", bits, {"replay_buffer_class": HerReplayBuffer}),
    "sdac_pixels": (
        "SDAC",
        "CnnPolicy",
        pixels,
        {"policy_kwargs": SMALL_CNN | {"features_extractor_class": sb3_extra.FittedCNN}},
    ),
    "sdac_memory_logged": ("SDAC", "MlpLstmPolicy", continuous, {"policy_kwargs": {"lstm_hidden_size": 4}}),
    "rainbow_defaults": ("Rainbow", "MlpPolicy", Noise, {}),
    "rainbow_masks": ("Rainbow", "MlpPolicy", Masked, {"burst_rate": 0.5, "distribution": "quantile", "n_atoms": 4}),
    "rainbow_frames": ("Rainbow", "CnnPolicy", frames, {"noisy": True, "n_atoms": 4, "policy_kwargs": SMALL_CNN}),
    "dqn_parts": ("DQN", "MultiInputPolicy", parts, {"munchausen": True, "policy_kwargs": SMALL_PARTS}),
    "double_dqn_impala": (
        "DoubleDQN",
        "CnnPolicy",
        pixels,
        {
            "exploration_decay": "exponential",
            "image_shift": 1,
            "weight_decay": 0.3,
            "policy_kwargs": {
                "features_extractor_class": sb3_extra.ImpalaCNN,
                "features_extractor_kwargs": {"features_dim": 4, "channels": (2,)},
            },
        },
    ),
    "a3c_std": ("A3C", sb3_extra.StateDependentStdPolicy, continuous, {"n_workers": 1, "n_steps": 8}),
    "a3c_parts": ("A3C", "MultiInputPolicy", parts, {"n_workers": 1, "n_steps": 8, "policy_kwargs": SMALL_PARTS}),
    "reinforce_pixels": ("REINFORCE", "CnnPolicy", pixels, {"n_episodes": 1, "policy_kwargs": SMALL_CNN}),
}
#: The runs whose files are kept of today's format, and what each has beside its zip.
KEPT = {
    "sdac_defaults": ("checkpoint",),
    "sdac_switches": ("buffer", "policy"),
    "rainbow_masks": ("checkpoint",),
    "rainbow_frames": ("buffer",),
    "a3c_std": ("policy",),
    "reinforce_pixels": (),
}


def observations(model):
    space = model.observation_space
    rng = np.random.default_rng(0)

    def draw(part):
        if isinstance(part, spaces.Box):
            return rng.uniform(part.low, part.high, (12, *part.shape)).astype(part.dtype)
        return rng.integers(2, size=(12, *part.shape))

    return {key: draw(part) for key, part in sorted(space.items())} if isinstance(space, spaces.Dict) else draw(space)


def outputs(policy):
    """The actions, and the numbers behind them, since a small policy may choose one action everywhere."""
    found = {"actions": policy.predict(observations(policy), deterministic=True)[0]}
    with th.no_grad():
        obs = policy.obs_to_tensor(observations(policy))[0]
        if hasattr(policy, "q_net"):
            found["values"] = policy.q_net(obs).numpy()
        elif hasattr(policy, "predict_values"):
            found["values"] = policy.predict_values(obs).numpy()
    return {name: value.tolist() for name, value in found.items()}


def compress(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, extras in KEPT.items():
        algorithm, policy, make_env, settings = RUNS[name]
        if algorithm not in ("A3C", "REINFORCE"):
            settings = settings | {"buffer_size": 200, "learning_starts": 16, "batch_size": 8, "train_freq": 8}
        if algorithm == "SDAC":
            settings |= {"n_bins": 5, "n_atoms": 8}
        if name == "rainbow_masks":
            settings["untried_bonus"] = 0.0  # Its table is large, and a checkpoint's zip can't be compressed.
        settings = settings | {"policy_kwargs": {"net_arch": [6, 6]} | settings.get("policy_kwargs", {})}
        model = getattr(sb3_extra, algorithm)(policy, make_env(), seed=0, device="cpu", shortcuts=False, **settings)
        if name == "sdac_defaults":
            model.add_demonstrations(play(make_env(), 2))
        run, model.default_timesteps = folder / f"{name}_run", STEPS
        callback = sb3_extra.ResumeCallback(run, every_steps=STEPS // 2, keep=2) if "checkpoint" in extras else None
        model.learn(None if name == "sdac_defaults" else STEPS, callback, progress_bar=False)
        if callback:
            shutil.rmtree(max(run.iterdir()))
        model.save(folder / name)
        compress(folder / f"{name}.zip")
        expected = outputs(model.policy)
        if algorithm == "SDAC":
            expected["probabilities"] = model.action_probabilities(observations(model))[1].tolist()
            expected["returns"] = [part.tolist() for part in model.return_distribution(observations(model), raw=True)]
        if "policy" in extras:
            model.policy.save(folder / f"{name}.pt")
        if "buffer" in extras:
            model.save_replay_buffer(folder / name)
            expected["reward_sum"] = float(model.replay_buffer.rewards.sum())
        (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    from tests.saving import switches  # The files must name these classes by their module.

    switches.write(Path(__file__).parent / f"format_{FORMAT_VERSION}")
