"""Every flag takes effect, or is refused."""

from pathlib import Path

import pytest
import torch as th

from sb3_extra.cli import tune
from sb3_extra.cli.options import add_run_arguments
from sb3_extra.cli.parsing import defaults_of

TRAIN = "train --algo reinforce --env Dial-v0 -n 4"
SEARCH = (
    "--n-trials 50 --objective auc --threshold 1 --space a --narrow a --n-evaluations 1 --n-top 1 --n-seeds 2 "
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
    assert len(flags_in(f"{SEARCH} --storage --study-name --n-jobs")) == len(defaults_of(tune.add_search_arguments))


@pytest.mark.parametrize(
    ("command", "unused"),
    [
        (TRAIN, SEARCH),
        (f"{TRAIN} -optimize", f"{RUN} --trial-id 0"),
        (f"{TRAIN} -optimize", "--num-threads 2"),
        *((TRAIN, flag) for flag in ("--save-replay-buffer", "--wandb-group a", "--log-interval 1")),
        (f"{TRAIN} --eval-freq -1", "--eval-episodes 5 --n-eval-envs 2 --eval-env-kwargs pay:1 --baseline a"),
        (f"{TRAIN} --algo a2c", "--checkpoint-minutes 10 --checkpoint-freq 1"),
        (f"{TRAIN} --seed 0 1", "--verbose --progress"),
        ("train --resume a", "--seed 1 --eval-freq 2"),
        ("eval agent.zip", "--exp-id 1 --load-best"),
        ("plot", "--episode-window 5"),
        pytest.param(TRAIN, "--device cuda", marks=pytest.mark.skipif(th.cuda.is_available(), reason="it takes effect")),
    ],
)
def test_a_flag_without_effect_is_refused_before_anything_is_written(cli, command, unused):
    Path("agent.zip").touch()
    errors = cli(f"{command} {unused}", status=1)
    assert [flag for flag in flags_in(unused) if flag not in errors] == [] and not Path("logs").exists()


def test_the_number_of_threads_holds_while_it_trains(cli, hook, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    seen = set()
    hook(lambda _: seen.add(th.get_num_threads()))
    try:
        cli("train --algo reinforce --env Hooked-v0 -n 4 --num-threads 2")
    finally:
        th.set_num_threads(1)
    assert seen == {2}
