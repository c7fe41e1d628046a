"""Action masks from any source, with every algorithm."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

import sb3_extra
from sb3_extra import A3C, DQN, REINFORCE, SDAC
from sb3_extra.envs.translation import Actions
from tests.envs import Counter, same_weights

PLACES = ["method", "info", "observation"]


class Strict(gym.Env):
    """One tool is legal, another at each step, and none once the episode has terminated."""

    observation_space = spaces.Dict(t=spaces.Box(0, 9, (1,)), action_mask=spaces.Box(0, 1, (3,), np.int8))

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
    return cls(policy, env, action_masks=source, seed=0, shortcuts=False, policy_kwargs={"net_arch": [8]}, **settings)


@pytest.mark.parametrize("source", PLACES)
@pytest.mark.parametrize(("cls", "policy"), [(DQN, "MlpLstmPolicy"), (SDAC, "MlpPolicy"), (SDAC, "MlpLstmPolicy")])
def test_no_action_is_illegal(cls, source, policy, tmp_path):
    env = Strict(mixed=cls is not DQN)
    small(cls, env, source, policy).learn(40).save(tmp_path / "model")
    model = sb3_extra.load(tmp_path / "model", env, allow_pickle=False)
    evaluate_policy(model, model.wrap_env(env), 3)
    obs, info = env.reset()
    env.step(model.predict(obs, action_masks=None if source == "observation" else info["action_mask"])[0])


@pytest.mark.parametrize("source", PLACES)
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_masks_of_a_vector_env(mode, source):
    env = gym.vector.VectorWrapper(gym.vector.SyncVectorEnv([lambda: Strict(mixed=True)] * 3, autoreset_mode=mode))
    assert small(SDAC, env, source).learn(60).num_timesteps >= 60


@pytest.mark.parametrize("source", ["info", "observation"])
def test_an_export_obeys_them(source):
    masks = th.eye(3, dtype=th.int8)
    inputs = [{"action_mask": masks, "t": th.zeros(3, 1)}] + [masks.bool()] * (source == "info")
    assert sb3_extra.export(small(SDAC, Strict(mixed=True), source)).module()(*inputs)["tool"].tolist() == [0, 1, 2]


class Shows(gym.Wrapper):
    """Leaves the mask in one place alone."""

    def __init__(self, place, mixed=False):
        super().__init__(Strict(mixed))
        self.place = place
        if place != "observation":
            self.observation_space = self.observation_space["t"]

    def get_wrapper_attr(self, name):
        if name == "action_masks" and self.place != "method":
            raise AttributeError(name)
        return super().get_wrapper_attr(name)

    def _hide(self, obs, *rest):
        return obs if self.place == "observation" else obs["t"], *rest[:-1], rest[-1] if self.place == "info" else {}

    def reset(self, **kwargs):
        return self._hide(*self.env.reset(**kwargs))

    def step(self, action):
        return self._hide(*self.env.step(action))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("cls", [DQN, SDAC, REINFORCE, A3C])
def test_a_mask_that_is_seen_is_obeyed_and_then_needed(cls, place, tmp_path):
    model = small(cls, env := Shows(place), None).learn(24)
    assert model.adapter.mask_source == place
    model.save(tmp_path / "model")
    obs = env.reset()[0]
    if place == "observation":
        env.step(sb3_extra.load(tmp_path / "model").predict(obs)[0])
    else:
        with pytest.raises(ValueError, match="action_masks=False"):
            sb3_extra.load(tmp_path / "model").predict(obs)
    assert sb3_extra.load(tmp_path / "model", action_masks=False).predict(obs)[0] in range(3)


def test_finding_a_mask_trains_as_naming_it_does():
    assert same_weights(*(small(DQN, Shows("info"), source).learn(40) for source in (None, "info")))


@pytest.mark.parametrize("cls", [DQN, REINFORCE])
def test_a_mask_that_only_steps_give_is_not_ignored(cls):
    env = Counter()
    env.step = lambda action, step=env.step: (*step(action)[:4], {"action_mask": [1, 0]})
    with pytest.raises(ValueError, match="from reset"):
        small(cls, env, None).learn(20)


def test_false_ignores_masks_and_stays_so():
    model = small(DQN, Strict(), False)
    with pytest.raises(AssertionError):
        model.learn(40)
    with pytest.raises(ValueError, match="constructor"):
        model.action_masks = None


def test_an_untrained_model_wraps_an_environment_with_the_masks_in_its_info():
    env = small(DQN, Shows("info"), None).wrap_env(Shows("info"))
    env.reset()
    assert env.env_method("action_masks")[0].sum() == 1


def bits(*values):
    return np.array(values, np.int8)


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (spaces.Discrete(4), [[0, 1], [1, 0]], "0110"),
        (spaces.Discrete(2), (False, True), "01"),
        (spaces.MultiDiscrete([2, 3]), (bits(0, 1), bits(1, 0, 1)), "01101"),
        (spaces.MultiDiscrete([2, 3]), [[0, 1], [1, 0, 1]], "01101"),
        (spaces.MultiDiscrete([2, 2]), bits(0, 1, 1, 0).reshape(2, 2), "0110"),
        (spaces.MultiDiscrete([[2], [3]]), ((bits(0, 1),), (bits(1, 0, 0),)), "01100"),
        (spaces.MultiBinary(3), bits(0, 1, 2), "100111"),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), (None, bits(0, 0, 1)), "11001"),
        (spaces.Dict(a=spaces.Box(0, 1), b=spaces.Discrete(2)), {"b": bits(0, 1)}, "11101"),
        (spaces.Dict(a=spaces.Box(0, 1), b=spaces.Discrete(2)), bits(0, 1), "11101"),
    ],
)
def test_every_form_of_mask_alone_and_in_a_list(space, mask, expected):
    actions, legal = Actions(space, 3), [digit == "1" for digit in expected]
    assert actions.masks(mask, 1).tolist() == [legal]
    for n_rows in (1, 2, 3):
        assert actions.masks([mask] * n_rows, n_rows).tolist() == [legal] * n_rows


@pytest.mark.parametrize("mask", [[0, -np.inf, 0], [0, 2], {"legal": [1, 1, 1]}, [], [None]])
def test_what_is_no_mask_is_refused(mask):
    with pytest.raises(ValueError, match="hold 3 booleans"):
        Actions(spaces.Discrete(3), 2).masks(mask, 1)


@pytest.mark.parametrize("stack", ["SB3", "Gymnasium"])
def test_the_newest_mask_of_a_stack_holds(stack):
    env = Shows("observation")
    env = VecFrameStack(DummyVecEnv([lambda: env]), 3) if stack == "SB3" else gym.wrappers.FrameStackObservation(env, 3)
    model = small(DQN, env, None).learn(30)
    obs = {"t": np.zeros(3), "action_mask": bits(1, 0, 0, 0, 1, 0, 0, 0, 1)}
    obs = {key: part.reshape(model.observation_space[key].shape) for key, part in obs.items()}
    assert model.predict(obs)[0] == 2


def test_the_mask_at_a_time_limit_comes_from_another_process():
    with contextlib.closing(SubprocVecEnv([Strict] * 2, "fork")) as env:
        batch = small(DQN, env, "method").learn(60).replay_buffer.sample(200)
    goes_on = batch.dones.ravel() == 0
    assert (batch.next_observations["t"].ravel()[goes_on] == 4).any()
    assert batch.next_action_masks[goes_on].equal(batch.next_observations["action_mask"][goes_on] > 0)


@pytest.mark.parametrize(
    ("source", "message"),
    [("method", "lacks"), ("observation", "lacks"), ("info", "every reset"), (True, "one of"), ("infos", "info")],
)
def test_a_source_without_masks_is_an_error(source, message):
    with pytest.raises(ValueError, match=message):
        small(DQN, "CartPole-v1", source).learn(4)


def test_taxi_takes_what_predict_returns():
    env = gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3")
    model, (obs, info) = small(DQN, env.spec.id, None), env.reset(seed=0)
    for _ in range(20):
        action = model.predict(obs, action_masks=info["action_mask"])[0]
        assert type(action) is np.int64 and info["action_mask"][action]
        obs, *_, info = env.step(action)
