"""Each form in which people hold a log gives the same steps."""

import pickle

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_extra import DQN, SDAC
from tests.envs import Counter, RandomEnv, tiny
from tests.logged.helpers import logged, play
from tests.logged.test_reading import assert_same

NAMES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
WIDE = spaces.Box(-1, 1, (12,))


def steps_of(episodes):
    return [step for episode in episodes for step in episode]


def arrays_of(episodes):
    return {name: np.array(column) for name, column in zip(NAMES, zip(*steps_of(episodes), strict=True), strict=True)}


def wide(arrays, pattern="{}_{}"):
    columns = {name: column for name, column in arrays.items() if column.ndim == 1}
    vectors = {name: column for name, column in arrays.items() if column.ndim == 2}
    columns |= {pattern.format(name, at): part for name, column in vectors.items() for at, part in enumerate(column.T)}
    return pd.DataFrame(columns).sort_index(axis=1)


def read(source, env=None, cls=SDAC, **settings):
    return logged(tiny(cls, env or RandomEnv(WIDE, spaces.Box(-2, 2, (2,))), n_steps=2, **settings).add_demonstrations(source))


def test_every_form_gives_the_same_steps(tmp_path):
    episodes = play(RandomEnv(WIDE, spaces.Box(-2, 2, (2,))), 4)
    arrays = arrays_of(episodes)
    in_cells = pd.DataFrame({name: list(column) for name, column in arrays.items()})
    np.savez(tmp_path / "log.npz", **arrays)
    wide(arrays).to_csv(tmp_path / "wide.csv")
    wide(arrays, "{}[{}]").rename(columns=str.title).to_csv(tmp_path / "excel.CSV", sep=";", index=False, encoding="utf-8-sig")
    in_cells.to_csv(tmp_path / "cells.csv", index=False)
    sb3_style = {name: column for name, column in arrays.items() if name != "terminals"}
    sources = [arrays, wide(arrays), in_cells, in_cells.to_dict("records"), *tmp_path.iterdir()]
    sources += [steps_of(episodes), iter(steps_of(episodes)), [arrays_of([episode]) for episode in episodes]]
    sources += [
        [np.array(episode, object) for episode in episodes],
        sb3_style | {"dones": arrays["terminals"] | arrays["timeouts"]},
    ]
    sources.append(arrays | {"observations": pd.DataFrame(arrays["observations"]).add_prefix("sensor ")})
    for source in sources:
        assert_same(read(source), read(episodes))


def test_the_parts_of_a_dict_are_found_by_their_keys():
    env = RandomEnv(spaces.Dict(pos=spaces.Box(-1, 1, (2,)), pos_goal=spaces.Discrete(3)))
    episodes = play(env, 3)
    arrays = arrays_of(episodes)
    nested = {name: {key: np.array([obs[key] for obs in arrays[name]]) for key in ("pos", "pos_goal")} for name in NAMES[::3]}
    flat = {f"{name}/{key}": part for name, parts in nested.items() for key, part in parts.items()}
    flat |= {name: column for name, column in arrays.items() if name not in nested}
    for source in (arrays, arrays | nested, flat, wide(flat)):
        assert_same(read(source, env), read(episodes, env))


def test_without_next_observations_no_step_leads_into_another_episode():
    log = {"observations": [0, 1, 2, 10, 11, 20, 21], "actions": [0] * 7, "rewards": [1] * 7}
    log |= {"terminals": [0, 0, 0, 0, 1, 0, 0]}
    for ends in ({"timeouts": [0, 0, 1, 0, 0, 0, 0]}, {"episode": list("aaabbcc")}):
        batch = read(log | ends, Counter(), DQN, gamma=1.0)
        assert batch.observations.ravel().tolist() == [0, 1, 10, 11, 20]
        assert batch.rewards.ravel().tolist() == [2, 1, 2, 1, 1] and batch.dones.ravel().tolist() == [0, 0, 1, 1, 0]
        assert batch.next_observations[[0, 1, 4]].ravel().tolist() == [2, 2, 21]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("level,valve\n1,2\n", "lacks `rewards`.*'valve'"),
        ("obs,action,reward,done\n1,0,1,0\n2,0,1,1\n", "terminated or met a time limit"),
        ("obs,action,reward,terminal\n1,0,1,0\n,,,\n2,0,,1\n", "row 2 .*`reward` is empty"),
        ("obs;action;reward;terminal\n1,5;0;1;0\n2,5;0;1;1\n", "row 0 .*'1,5'.*decimal"),
        ("obs,action,reward,terminal\n1,0,(1.5),1\n", "`reward`.*isn't made of numbers"),
        ("", "pandas can't read"),
        ("obs,action,reward,terminal\n7,1,0,1,0\n8,2,0,1,1\n", "pandas can't read"),
        ("obs,action,reward,terminal,episode\n1,0,1,0,a\n1,0,1,0,b\n2,0,1,0,a\n", "Sort it"),
        ("obs,observations,action,reward,terminal\n1,2,0,1,1\n", "means the same"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "log.csv", Counter(), DQN)


def test_no_file_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    (tmp_path / "log.pkl").write_bytes(pickle.dumps(Trap()))
    np.savez(tmp_path / "log.npz", rewards=np.array([Trap()]))
    for name in ("log.pkl", "log.npz"):
        with pytest.raises(ValueError, match="allow_pickle"):
            read(tmp_path / name)
    assert not (tmp_path / "ran").exists()


class Masked(Counter):
    def action_masks(self):
        return [True, True]


LOG = {
    "observations": [0, 1, 2],
    "next_observations": [1, 2, 3],
    "actions": [0, 1, 0],
    "rewards": [1] * 3,
    "terminals": [0] * 3,
}
MASKS = [[1, 0], [1, 1], [1, 0], [0, 1]]
ANY, UNKNOWN = [1, 1], [0, 0]


@pytest.mark.parametrize(
    ("columns", "before", "after"),
    [
        ({"action_masks": MASKS[:3], "next_action_masks": MASKS[1:]}, MASKS[:3], MASKS[1:]),
        ({"action_masks": MASKS[:3]}, MASKS[:3], [*MASKS[1:3], UNKNOWN]),
        ({"infos": {"action_mask": MASKS}}, MASKS[:3], MASKS[1:]),
        ({"infos": [{"action_mask": mask} for mask in MASKS[1:]]}, [ANY, *MASKS[1:3]], MASKS[1:]),
        ({}, [ANY] * 3, [[0, 1], [1, 0], UNKNOWN]),
    ],
)
def test_a_log_keeps_its_masks_and_no_target_takes_an_action_that_may_be_illegal(columns, before, after):
    batch = logged(tiny(DQN, Masked()).add_demonstrations(LOG | columns))
    assert (batch.action_masks.tolist(), batch.next_action_masks.tolist()) == (before, after)


def test_a_log_is_ready_for_masks_that_are_first_seen_in_an_info():
    class Hinting(Counter):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": np.int8([1, 1])}

    model = tiny(DQN, Hinting()).add_demonstrations(LOG).learn(0)
    assert logged(model).next_action_masks.tolist() == [[0, 1], [1, 0], UNKNOWN]


def test_an_illegal_action_is_refused():
    with pytest.raises(ValueError, match=r"step 1 .*mask forbids"):
        tiny(DQN, Masked()).add_demonstrations(LOG | {"action_masks": [[1, 0]] * 3})


def test_a_cost_limit_takes_the_costs_of_a_log():
    steps = [([index], 0, 1.0, [index + 1], False, False, {"cost": index / 2}) for index in range(3)]
    for source in (steps, LOG | {"costs": [0, 0.5, 1]}):
        assert logged(tiny(DQN, Counter(), cost_limit=1).add_demonstrations(source)).costs.ravel().tolist() == [0, 0.5, 1]
    with pytest.raises(ValueError, match="cost_limit"):
        tiny(DQN, Counter(), cost_limit=1).add_demonstrations(LOG)
