"""Action masks from any source, with every algorithm."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

import sb3_extra
from sb3_extra import A3C, DQN, SDAC
from sb3_extra.common.evaluation.playing import player


class Strict(gym.Env):
    """One tool is legal, another at each step, and none once the episode has terminated."""

    observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)), action_mask=spaces.MultiBinary(3))

    def __init__(self, mixed=False):
        self.action_space = spaces.Dict(force=spaces.Box(0, 1, (1,)), tool=spaces.Discrete(3)) if mixed else spaces.Discrete(3)

    def action_masks(self):
        return self.mask

    def _observe(self, ended=False):
        self.mask = np.eye(3, dtype=np.int8)[self.np_random.integers(3)] * np.int8(not ended)
        return {"t": np.float32([self.t]), "action_mask": self.mask}, {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe()

    def step(self, action):
        assert self.mask[action["tool"] if isinstance(action, dict) else action]
        self.t += 1
        obs, info = self._observe(terminated := self.np_random.random() < 0.2)
        return obs, 1.0, terminated, self.t == 4, info


def small(cls, env, source, policy="MlpPolicy"):
    settings = {"learning_starts": 16, "buffer_size": 99} if cls in (DQN, SDAC) else {"n_workers": 1} if cls is A3C else {}
    return cls(policy, env, action_masks=source, seed=0, policy_kwargs={"net_arch": [8]}, **settings)


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
@pytest.mark.parametrize("source", ["method", "info", "observation"])
@pytest.mark.parametrize("cls", [DQN, SDAC])
def test_no_action_is_illegal(cls, source, policy, tmp_path):
    env = Strict(mixed=cls is not DQN)
    small(cls, env, source, policy).learn(40).save(tmp_path / "model")
    model = sb3_extra.load(tmp_path / "model", env, allow_pickle=False)
    with player(model, 0, True) as play:
        play(3)
    obs, info = env.reset()
    env.step(model.predict(obs, action_masks=None if source == "observation" else info["action_mask"])[0])


@pytest.mark.parametrize("source", ["method", "info", "observation"])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_masks_of_a_vector_env(mode, source):
    env = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([lambda: Strict(mixed=True)] * 3, autoreset_mode=mode))
    assert small(SDAC, env, source).learn(60).num_timesteps >= 60


@pytest.mark.parametrize("source", ["info", "observation"])
def test_an_export_obeys_them(source):
    masks = th.eye(3, dtype=th.int8)
    inputs = [{"action_mask": masks, "t": th.zeros(3, 1)}] + [masks.bool()] * (source == "info")
    assert sb3_extra.export(small(SDAC, Strict(mixed=True), source)).module()(*inputs)["tool"].tolist() == [0, 1, 2]


def test_unused_masks_get_one_hint():
    with pytest.warns(UserWarning, match='action_masks="info"') as warned:
        DQN("MlpPolicy", "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3").learn(4).learn(4)
    assert len(warned) == 1


@pytest.mark.parametrize(
    ("source", "message"), [("method", "lacks"), ("observation", "lacks"), ("info", "every reset"), ("infos", "info")]
)
def test_a_source_without_masks_is_an_error(source, message):
    with pytest.raises(ValueError, match=message):
        small(DQN, "CartPole-v1", source).learn(4)


def test_taxi_takes_what_predict_returns():
    env = gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3")
    model, (obs, info) = small(DQN, env, "info"), env.reset(seed=0)
    for _ in range(20):
        action = model.predict(obs, action_masks=info["action_mask"])[0]
        assert isinstance(action, np.ndarray) and info["action_mask"][action]
        obs, *_, info = env.step(action)
