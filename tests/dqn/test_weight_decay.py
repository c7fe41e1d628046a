import pytest
import torch as th
from gymnasium import spaces

from sb3_extra import DQN, Rainbow
from sb3_extra.dqn import MlpPolicy
from tests.envs import RandomEnv, same_weights, tiny, weights

BOARD, SMALL_BOARD = (spaces.Box(0, 1, (side, side, 2), bool) for side in (10, 5))
OWN_OPTIMIZERS = [{"optimizer_class": th.optim.RMSprop}, *({"optimizer_kwargs": {"weight_decay": own}} for own in (0.01, 0))]


def test_it_trains_as_torchs_adamw():
    def trained(**settings):
        return weights(tiny(DQN, RandomEnv(), learning_rate=0.01, **settings).learn(64))

    adamw = {"optimizer_class": th.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}}
    decayed = trained(weight_decay=0.5)
    th.testing.assert_close(decayed, trained(policy_kwargs=adamw, shortcuts=False))
    assert not same_weights(decayed, trained())


@pytest.mark.parametrize(
    ("space", "policy_kwargs", "decay"),
    [(BOARD, {}, 0.05), (BOARD, {"optimizer_kwargs": {"eps": 1e-4}}, 0.05), (SMALL_BOARD, {}, 0.05)]
    + [(BOARD, own, 0) for own in OWN_OPTIMIZERS],
)
def test_the_presets_have_it_unless_the_optimizer_is_the_users(space, policy_kwargs, decay):
    assert tiny(Rainbow, RandomEnv(space), policy_kwargs=policy_kwargs).weight_decay == decay


@pytest.mark.parametrize("own", OWN_OPTIMIZERS)
def test_it_is_refused_beside_an_optimizer_of_the_users(own):
    with pytest.raises(ValueError, match="weight_decay=0"):
        tiny(DQN, RandomEnv(), weight_decay=0.1, policy_kwargs=own)


def test_it_is_refused_beside_an_optimizer_that_a_policy_builds_itself():
    class OwnOptimizer(MlpPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.optimizer = th.optim.RMSprop(self.q_net.parameters())

    with pytest.raises(ValueError, match="weight_decay=0"):
        DQN(OwnOptimizer, RandomEnv(), buffer_size=10, weight_decay=0.1)


@pytest.mark.parametrize(
    ("saved", "changes", "decay"), [(0.5, {}, 0.5), (0.5, {"weight_decay": 0}, 0), (0, {"weight_decay": 1}, 1)]
)
def test_load_keeps_it_or_changes_it(saved, changes, decay, tmp_path):
    tiny(DQN, RandomEnv(), weight_decay=saved).learn(32).save(tmp_path / "model")
    [group] = DQN.load(tmp_path / "model", **changes).policy.optimizer.param_groups
    assert (group["weight_decay"], group["decoupled_weight_decay"]) == (decay, decay > 0)
