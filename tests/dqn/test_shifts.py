import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import dqn as sb3_dqn

from sb3_extra import DQN, Rainbow
from sb3_extra.rl.shifts import Shift
from tests.envs import DICT, RandomEnv, same_weights, tiny, weights

BOARD = spaces.Box(0, 1, (10, 10, 2), bool)


def moved_cell_by_cell(image, down, right):
    moved = th.zeros_like(image)
    for row, column in itertools.product(*map(range, image.shape[-2:])):
        if 0 <= row + down < image.shape[-2] and 0 <= column + right < image.shape[-1]:
            moved[..., row + down, column + right] = image[..., row, column]
    return moved


@pytest.mark.parametrize("channels_last", [False, True])
def test_every_other_image_moves_by_every_offset_and_by_no_other(channels_last):
    th.manual_seed(0)
    first, second, third = images = th.arange(1, 181, dtype=th.uint8).view(3, 3, 4, 5)
    expected = [
        th.stack([moved_cell_by_cell(first, *offset), second, moved_cell_by_cell(third, *offset)])
        for offset in itertools.product((-1, 0, 1), repeat=2)
    ]
    if channels_last:
        images, expected = images.movedim(1, -1), [each.movedim(1, -1) for each in expected]
    seen = [Shift(1, channels_last)(images) for _ in range(100)]
    assert {str(each.tolist()) for each in seen} == {str(each.tolist()) for each in expected}


def test_it_changes_training_and_a_recording_draws_the_same_shifts():
    def trained(**settings):
        return tiny(DQN, RandomEnv(BOARD), **settings).learn(64)

    recorded = trained(image_shift=1)
    th.testing.assert_close(weights(recorded), weights(trained(image_shift=1, shortcuts=False)))
    assert not same_weights(weights(recorded), weights(trained()))


@pytest.mark.parametrize(
    ("policy", "space", "shift"),
    [
        ("CnnPolicy", BOARD, Shift(1, True)),
        (sb3_dqn.CnnPolicy, BOARD, Shift(1, True)),
        ("CnnPolicy", spaces.Box(0, 1, (2, 10, 10)), Shift(1, False)),
        ("CnnPolicy", spaces.Box(0, 255, (20, 20, 3), np.uint8), Shift(1, False)),
        ("CnnPolicy", spaces.Box(0, 1, (7, 7, 20)), None),
        ("CnnPolicy", spaces.Box(0, 255, (84, 84, 1), np.uint8), None),
        ("CnnLstmPolicy", BOARD, None),
        ("MlpPolicy", BOARD, None),
    ],
)
def test_the_presets_shift_images_along_their_sides(policy, space, shift):
    assert Rainbow(policy, RandomEnv(space), buffer_size=99)._update_settings.shift == shift


@pytest.mark.parametrize(
    ("actions", "cells"),
    [(spaces.Discrete(9), 1), (spaces.Discrete(10), 0), (spaces.MultiDiscrete([4, 4]), 1), (spaces.MultiDiscrete([2, 10]), 0)],
)
def test_the_presets_do_not_shift_where_an_action_may_name_a_cell(actions, cells):
    assert Rainbow("CnnPolicy", RandomEnv(BOARD, actions), buffer_size=99).image_shift == cells


@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", BOARD), ("CnnLstmPolicy", BOARD), ("CnnPolicy", DICT)])
def test_a_shift_that_cannot_be_made_is_refused(policy, space):
    with pytest.raises(ValueError, match="image_shift=0"):
        DQN(policy, RandomEnv(space), buffer_size=99, image_shift=1)
