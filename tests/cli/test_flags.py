"""Every flag takes effect, or is named."""

import pytest
import torch as th

from sb3_extra.cli import tune
from sb3_extra.cli.parsing import defaults_of
from sb3_extra.cli.single import add_run_arguments

TRAIN = "train --algo reinforce --env Dial-v0 -n 4"
SEARCH = (
    "--n-trials 50 --n-jobs 1 --objective auc --threshold 1 --space a --narrow a --n-evaluations 1 --n-top 1 --n-seeds 2 "
    "--trial-timeout 9 --sampler tpe --pruner none --n-startup-trials 1 --optimization-log-path a --no-optim-plots"
)
RUN = (
    "--eval-freq 1 --save-freq 1 --save-replay-buffer --trained-agent a.zip --truncate-last-trajectory no --uuid --demos a "
    "--checkpoint-minutes 1 --checkpoint-freq 1 --tensorboard-log a --log-interval 1 --progress --track "
    "--wandb-project-name a --wandb-entity a --wandb-group a --wandb-tags a"
)


def flags_in(words):
    return [word for word in words.split() if word.startswith("--")]


def test_the_lists_here_are_whole():
    assert len(flags_in(RUN)) == len(defaults_of(add_run_arguments))
    assert len(flags_in(f"{SEARCH} --storage --study-name")) == len(defaults_of(tune.add_search_arguments))


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        (TRAIN, SEARCH),
        (
            f"{TRAIN} -optimize --n-trials 1 --n-evaluations 1 --no-optim-plots",
            f"{RUN} --trial-id 0 --num-threads 2 --verbose",
        ),
        (TRAIN, "--save-replay-buffer --truncate-last-trajectory true --wandb-group a --log-interval 1"),
        (f"{TRAIN} --eval-freq -1", "--eval-episodes 5 --n-eval-envs 2 --eval-env-kwargs pay:1"),
        (f"{TRAIN} --algo a2c -params n_envs:1", "--checkpoint-minutes 10 --checkpoint-freq 1"),
        (f"{TRAIN} --seed 0 1", "--verbose --progress"),
        pytest.param(TRAIN, "--device cuda", marks=pytest.mark.skipif(th.cuda.is_available(), reason="it takes effect")),
    ],
)
def test_a_flag_of_train_without_effect_is_named(cli, command, unused):
    cli(f"{command} {unused}")
    assert [flag for flag in flags_in(unused) if flag not in cli.warned] == []


def test_a_flag_of_eval_enjoy_or_plot_without_effect_is_named(cli):
    cli(f"{TRAIN} --save-freq 2 -params n_envs:1")
    assert not cli.warned
    for command, unused in [
        ("eval logs/reinforce/Dial-v0_1/Dial-v0.zip", "--folder a --exp-id 1 --load-best --load-checkpoint 2 --algo ppo"),
        ("eval --load-checkpoint 2", "--load-best --load-last-checkpoint --verbose"),
        ("enjoy --no-render -n 1", "--norm-reward --custom-objects"),
        ("plot", "--episode-window 5"),
    ]:
        cli(f"{command} {unused}")
        assert [flag for flag in flags_in(unused) if flag not in cli.warned] == []


def test_the_number_of_threads_holds_while_it_trains(cli, hook, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    seen = set()
    hook(lambda _: seen.add(th.get_num_threads()))
    try:
        cli("train --algo reinforce --env Hooked-v0 -n 4 --num-threads 2")
    finally:
        th.set_num_threads(1)
    assert seen == {2}
