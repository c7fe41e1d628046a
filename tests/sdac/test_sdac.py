import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise

from benchmarks.envs import TrapCheese
from sb3_extra import SDAC
from sb3_extra.sdac.exploration import Explorer
from tests.envs import RandomEnv, tiny

BOX = spaces.Box(np.float32([-1, 0]), np.float32([3, 0.5]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_bins": 1}, "n_bins.*at least 2"),
        ({"v_min": 1, "v_max": 1}, "v_min.*below.*v_max"),
        ({"v_min": 2, "reward_scale": 1}, "v_min.*below.*v_max"),
        ({"update": "published", "action_embedding": "squarewave"}, "action_embedding.*Did you mean 'square_wave'"),
        ({"reward_scale": 0}, "reward_scale.*above 0"),
        ({"entropy_floor": 0.5}, "entropy_floor.*2 numbers"),
        ({"update": "published", "exploration_modes": (1, 1, 1)}, "exploration_modes.*add up to 1"),
        ({"ent_coef": "automatic"}, "ent_coef.*auto_0.1"),
        ({"ent_coef": "auto", "update": "published"}, "published.*ent_coef"),
        ({"ent_coef": 0.1, "target_entropy": -1}, "target_entropy.*no effect"),
        ({"novelty_bonus": -1}, "novelty_bonus"),
        ({"policy_kwargs": {"n_critics": 0}}, "n_critics.*at least 1"),
        ({"use_sde": True}, "use_sde"),
        ({"priority_alpha": 0.7}, "priority_alpha.*prioritized_replay"),
        ({"policy_kwargs": {"n_bins": 5}}, "n_bins.*out of `policy_kwargs`"),
        ({"replay_buffer_class": HerReplayBuffer, "n_steps": 3}, "one-step.*n_steps"),
        ({"replay_buffer_class": HerReplayBuffer, "prioritized_replay": True}, "uniformly.*prioritized_replay"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        SDAC("MultiInputPolicy", BitFlippingEnv(n_bits=3, continuous=True), **settings)


def test_unbounded_actions():
    with pytest.raises(ValueError, match=r"action_space.*finite bounds"):
        SDAC("MlpPolicy", RandomEnv(action_space=spaces.Box(0, np.inf, (1,))))


@pytest.mark.parametrize("noise", [None, NormalActionNoise(np.zeros(2), np.full(2, 0.3))])
@pytest.mark.parametrize("update", ["pathwise", "published"])
def test_the_stored_bin_is_the_action_that_ran(noise, update):
    env = RandomEnv(action_space=BOX)
    model = tiny(SDAC, env, n_bins=5, action_noise=noise, update=update).learn(64)
    assert (len(np.unique(np.array(env.actions)[:, 0])) > 5) == (update == "pathwise")
    bins = model.policy.grid.from_stored(model.replay_buffer.transitions(np.arange(64)).actions).numpy()
    np.testing.assert_allclose(env.actions, BOX.low + (BOX.high - BOX.low) * bins / 4, atol=1e-6)


def test_predict_is_the_target_actor():
    model = tiny(SDAC, RandomEnv(action_space=BOX), n_bins=5, update="published")
    with th.no_grad():
        model.policy.actor_target.layers[-1].weight.zero_()
        model.policy.actor_target.layers[-1].bias.copy_(th.tensor([1, 1, 6, 1, 1, 0.1, 0.1, 0.1, 0.1, 9.6]).log())
    obs = np.zeros((4000, 3), np.float32)
    assert model.predict(obs[0], deterministic=True)[0].tolist() == [1, 0.5]
    assert (model.predict(obs)[0] == [1, 0.5]).mean(axis=0) == pytest.approx([0.6, 0.96], abs=0.03)


def test_exploration_modes_last_and_novelty_takes_the_stalest_bin():
    np.random.seed(0)
    explorer, logits = Explorer.new(np.array([4, 3])), np.tile(np.log([[0.6, 0.4, 1e-9, 1e-9]] * 2), (4000, 1, 1))
    explorer.note(np.array([[0, 0], [1, 1], [2, 1]]))
    explorer.choose(logits, (0.5, 0.3, 0.2), 2, 0.4)
    modes = explorer.modes.copy()
    bins = explorer.choose(logits, (0.5, 0.3, 0.2), 2, 0.4)
    assert (modes == explorer.modes).all() and np.bincount(modes) / 4000 == pytest.approx([0.5, 0.3, 0.2], abs=0.03)
    assert (bins[modes == 0] == [3, 2]).mean(axis=0) == pytest.approx([0.2, 0.2], abs=0.03)
    assert bins[modes == 1].max() == 1 and bins[modes == 1].mean() == pytest.approx(0.4, abs=0.03)
    assert not bins[modes == 2].any()
    explorer.choose(logits, (0.5, 0.3, 0.2), 2, 0.4)
    assert (modes != explorer.modes).any()


def test_the_published_reward_scale():
    env = RandomEnv(action_space=BOX)
    model = tiny(SDAC, env, reward_scale="max_reward", n_atoms=401).learn(24)
    largest = model.replay_buffer.rewards.max()
    assert largest > 1 and model.policy.support.ends.tolist() == pytest.approx([-200 * largest, 200 * largest])


def test_the_actor_can_have_its_own_learning_rate():
    model = tiny(SDAC, TrapCheese(), actor_learning_rate=0.0)
    before = model.actor.layers[-1].weight.clone(), model.critic.layers[-1].weight.clone()
    model.learn(40)
    assert model.actor.layers[-1].weight.equal(before[0]) and not model.critic.layers[-1].weight.equal(before[1])


def test_a_fixed_temperature_is_in_units_of_reward():
    model = tiny(SDAC, RandomEnv(action_space=BOX), ent_coef=0.2, shortcuts=False).learn(32)
    low, high = model.policy.support.ends.tolist()
    assert model.logger.name_to_value["train/ent_coef"] * (high - low) / 10 == pytest.approx(0.2, rel=1e-4)
    assert model.log_ent_coef is None and model.ent_coef_tensor.item() == pytest.approx(0.2)


def test_the_weights_grow_with_the_choices_and_not_with_their_square():
    def size(space):
        policy = tiny(SDAC, RandomEnv(action_space=space)).policy
        return sum(tensor.numel() for tensor in (*policy.parameters(), *policy.buffers()))

    assert size(spaces.Discrete(4000)) < 4 * size(spaces.Discrete(1000))
    assert size(spaces.MultiDiscrete([1000] + [2] * 20)) < 3 * size(spaces.Discrete(1040))


def test_priorities_follow_the_critics_error():
    model = tiny(SDAC, RandomEnv(action_space=BOX), prioritized_replay=True).learn(64)
    assert len(np.unique(model.replay_buffer.priorities[:64])) > 20


def test_a_buffer_of_sac_serves_as_demonstrations(tmp_path):
    env = RandomEnv(action_space=BOX)
    SAC("MlpPolicy", env, buffer_size=100).learn(30).save_replay_buffer(tmp_path / "sac")
    model = tiny(SDAC, env, n_bins=101)
    model.load_replay_buffer(tmp_path / "sac")
    bins = model.policy.grid.from_stored(model.replay_buffer.transitions(np.arange(30)).actions)
    np.testing.assert_allclose(model.policy.grid(bins), env.actions, atol=0.021)


def test_the_plot_shows_both_distributions(tmp_path):
    model, obs = tiny(SDAC, RandomEnv(action_space=BOX)).learn(32), np.zeros(3, np.float32)
    left, right = model.plot_distributions(obs, tmp_path / "plot.png").axes
    np.testing.assert_allclose([bar.get_height() for bar in left.patches], model.return_distribution(obs, raw=True)[1])
    np.testing.assert_allclose([line.get_ydata() for line in right.lines], model.action_probabilities(obs)[1])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
