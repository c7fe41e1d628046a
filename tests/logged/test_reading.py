import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from sb3_extra import DQN, SDAC, load
from sb3_extra.logged.sources import write_dataset
from tests.envs import DICT, IMAGE, VECTOR, Counter, RandomEnv, same_weights, tiny, weights
from tests.logged.helpers import logged, play

BOX = spaces.Box(np.float32([0, -50]), np.float32([600, 10]))
NESTED = spaces.Tuple((spaces.Dict(a=VECTOR, b=IMAGE), spaces.Discrete(2)))


class Logger(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.episodes = []

    def reset(self, **kwargs):
        self.obs, info = self.env.reset(**kwargs)
        self.episodes.append([])
        return self.obs, info

    def step(self, action):
        result = self.env.step(action)
        self.episodes[-1].append((self.obs, action, result[1], result[0], *result[2:4]))
        self.obs = result[0]
        return result


def assert_same(first, second):
    for name in ("observations", "actions", "rewards", "next_observations", "dones", "discounts"):
        th.testing.assert_close(getattr(first, name), getattr(second, name))


def stack(env):
    return VecFrameStack(make_vec_env(lambda: env), 3)


@pytest.mark.parametrize(
    ("cls", "observations", "actions", "wrap"),
    [
        (SDAC, VECTOR, BOX, None),
        (SDAC, DICT, spaces.MultiBinary(2), None),
        (SDAC, NESTED, spaces.Dict(on=spaces.Discrete(2, start=1), flow=BOX), None),
        (SDAC, VECTOR, spaces.Box(0, 3, (2,), np.int64), stack),
        (DQN, IMAGE, spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]), stack),
        (DQN, spaces.Discrete(4), spaces.Discrete(3, start=5), None),
        (DQN, VECTOR, spaces.Discrete(2), lambda env: VecNormalize(make_vec_env(lambda: env))),
        (DQN, IMAGE, spaces.Discrete(2), lambda env: VecFrameStack(VecTransposeImage(make_vec_env(lambda: env)), 2)),
        (DQN, spaces.Dict(a=VECTOR, b=IMAGE), spaces.Discrete(2), stack),
    ],
)
def test_a_log_is_stored_as_the_models_own_steps_would_be(cls, observations, actions, wrap):
    env = Logger(RandomEnv(observations, actions))
    model = tiny(cls, wrap(env) if wrap else env, n_steps=3, learning_starts=100).learn(24)
    model.add_demonstrations(env.episodes)
    assert_same(logged(model), model.replay_buffer.transitions(np.arange(24)))


def test_minari_saved_buffers_and_lists_agree(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Logger(RandomEnv(spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), BOX))
    SAC("MultiInputPolicy", env, buffer_size=30, seed=0).learn(20).save_replay_buffer(tmp_path / "buffer")
    episodes = [episode for episode in env.episodes if episode]
    write_dataset("plant/rule-v0", episodes, env.observation_space, BOX)
    expected = logged(tiny(SDAC, env, n_steps=2).add_demonstrations(episodes))
    dataset = minari.load_dataset("plant/rule-v0")
    for source in ("plant/rule-v0", dataset, list(dataset), tmp_path / "buffer", f"{tmp_path}/buffer.pkl"):
        assert_same(logged(tiny(SDAC, env, n_steps=2).add_demonstrations(source)), expected)
    with pytest.raises(FileNotFoundError, match="minari list local"):
        tiny(SDAC, env).add_demonstrations("plant/other-v0")
    with pytest.raises(ValueError, match="recover_environment"):
        tiny(SDAC, RandomEnv(env.observation_space, spaces.Box(-1, 1, (2,)))).add_demonstrations(dataset)


def test_no_return_runs_across_a_gap_or_from_one_addition_into_the_next():
    first, second = play(Counter(length=6), 2)
    model = tiny(DQN, Counter(), n_steps=4, gamma=1.0)
    batch = logged(model.add_demonstrations([first[:2] + first[3:5]]).add_demonstrations([second[:1], [], second[1:3]]))
    assert batch.rewards.ravel().tolist() == [2, 1, 2, 1, 1, 2, 1] and not batch.dones.any()
    assert (batch.next_observations - batch.observations).equal(batch.rewards)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (0, {"a": np.zeros(4), "b": 0}, r"`observation\['a'\]` has shape \(4,\)"),
        (0, {"a": np.zeros(3)}, r"`observation\['b'\]` is missing"),
        (0, {"a": np.zeros(3), "b": 0.5}, "outside Discrete"),
        (3, {"a": [0, np.nan, 0], "b": 0}, "next_observation.*NaN"),
        (1, [np.nan, 0], "`action`.*NaN"),
        (1, 3.0, "`action` has shape"),
        (2, 1e300, "`reward`.*infinity"),
        (2, None, "`reward`.*isn't made of numbers"),
        (4, 2, "`terminal`"),
        (slice(4, 6), [True], "a step must be"),
    ],
)
def test_a_wrong_step_is_named_and_nothing_is_added(field, value, message):
    env = RandomEnv(spaces.Dict(a=VECTOR, b=spaces.Discrete(3)), BOX)
    step = play(env, 1)[0][0]
    model, wrong = tiny(SDAC, env).add_demonstrations([[step]]), list(step)
    before, wrong[field] = weights(model), value
    with pytest.raises(ValueError, match=f"episode 1, step 2 .*{message}"):
        model.add_demonstrations([[step], [step, step, wrong, step]])
    assert len(logged(model).rewards) == 1 and same_weights(model, before)


def test_a_wrong_buffer_is_refused_in_the_same_way():
    buffer, model = tiny(DQN, Counter(length=5)).learn(16).replay_buffer, tiny(DQN, Counter())
    buffer.actions[7] = 2
    with pytest.raises(ValueError, match=r"episode 1, step 2 .*`action`"):
        model.add_demonstrations(buffer)
    with pytest.raises(ValueError, match="same task"):
        tiny(DQN, RandomEnv()).add_demonstrations(buffer)
    with pytest.raises(ValueError, match="no steps"):
        model.add_demonstrations([[]])


def test_a_log_is_scaled_like_the_steps_that_vec_normalize_has_seen():
    env = Logger(RandomEnv())
    played = tiny(DQN, VecNormalize(make_vec_env(lambda: env), gamma=0.9), learning_starts=999).learn(200).env
    fresh = tiny(DQN, VecNormalize(make_vec_env(RandomEnv), gamma=0.9)).add_demonstrations(env.episodes).env
    assert fresh.ret_rms.var == pytest.approx(played.ret_rms.var, rel=1e-4)
    np.testing.assert_allclose(fresh.obs_rms.var, played.obs_rms.var, rtol=0.02)


def test_a_log_beneath_a_frame_stack_is_scaled_by_the_present_statistics():
    def assert_scaled():
        statistics = model.get_vec_normalize_env().obs_rms
        first, second = ((step[0] - statistics.mean) / np.sqrt(statistics.var) for step in episodes[0][:2])
        np.testing.assert_allclose(logged(model).observations[:2], [[0, 0, 0, *first], [*first, *second]], atol=1e-4)

    episodes = sorted(play(RandomEnv(spaces.Box(50, 150, (3,))), 5), key=len, reverse=True)
    model = tiny(DQN, VecFrameStack(VecNormalize(make_vec_env(RandomEnv)), 2), learning_starts=0).add_demonstrations(episodes)
    assert model.get_vec_normalize_env().obs_rms.mean.min() > 80
    assert_scaled()
    assert model.learn(40).get_vec_normalize_env().obs_rms.mean.max() < 70
    assert_scaled()


@pytest.mark.parametrize("wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward])
def test_a_log_of_unknown_scale_is_refused(wrapper):
    with pytest.raises(ValueError, match=f"{wrapper.__name__}.*raw units"):
        tiny(DQN, wrapper(RandomEnv())).add_demonstrations(play(RandomEnv(), 1))


def test_actions_are_clipped_unless_they_are_in_other_units():
    def add(*actions):
        steps = [([index], action, 1.0, [index + 1], False, False) for index, action in enumerate(actions)]
        return logged(tiny(SDAC, Counter(spaces.Box(0, 2, (1,)))).add_demonstrations(steps)).actions.ravel().tolist()

    assert add(-0.5, 1.5, 300) == [-1, 0.5, 1]
    with pytest.raises(ValueError, match="environment's units"):
        add(90, 1, 45)


@pytest.mark.parametrize("copies", [(), (0,), (3,), (0, 3)])
def test_a_log_of_overwritten_observations_is_refused(copies):
    episodes = []
    for _ in range(2):
        obs, steps = np.zeros(1), []
        for _ in range(3):
            obs += 1  # The step has written into the array before the log looks at it.
            step = (obs[:], 0, 1.0, obs[:], False, False)
            steps.append([part.copy() if index in copies else part for index, part in enumerate(step)])
        episodes.append(steps)
    with pytest.raises(ValueError, match="log copies"):
        tiny(DQN, Counter()).add_demonstrations(episodes)


def test_adding_episodes_one_by_one_seldom_moves_the_earlier_ones():
    model, buffers, episodes = tiny(DQN, Counter()), [], play(Counter(length=2), 64)
    for episode in episodes:
        buffers.append(model.add_demonstrations([episode])._replay.demonstrations.buffer)
    assert len(set(map(id, buffers))) <= 7
    assert_same(logged(model), logged(tiny(DQN, Counter()).add_demonstrations(episodes)))


def test_a_log_is_not_taken_unscaled_by_a_model_that_has_left_its_vec_normalize(tmp_path):
    tiny(DQN, VecNormalize(make_vec_env(Counter))).learn(8).save(tmp_path / "model")
    with pytest.raises(ValueError, match="Pass `env`"):
        load(tmp_path / "model").add_demonstrations(play(Counter(), 1))
