"""Whole programs: fusion, memory, bad indices, threads, and the cache of machine code."""

import multiprocessing
import os
from functools import partial

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_extra.fast.recording import record
from sb3_extra.fast.runtime import training_runtime
from sb3_extra.native import team
from sb3_extra.native.machine import Cache, Machine, Processor, host
from tests.native.helpers import assert_like_torch, compiled

STEPS = [
    lambda x, y: x + y,
    lambda x, y: x.T * 0.5 - y,
    lambda x, y: x.add_(y.clone(), alpha=0.5),
    lambda x, y: x.copy_(y.T.clone()),
    lambda x, y: x[:, 1:].copy_(y[:, :-1].clone()).mean() + y,
    lambda x, y: x[2].zero_() + y,
    lambda x, y: x - y.sum(0) / 18,
    lambda x, y: x * y.amax(1, True).clamp(-1, 1),
    lambda x, y: (x.view(2, 9, 18).mean(0).repeat(2, 1) if x.is_contiguous() else x) + y.flip(0),
    lambda x, y: x @ y / 18,
    lambda x, y: x.gather(1, (y > 0).long() * 5),
    lambda x, y: x.cumsum(0) / 18 + y.sort().values,
    lambda x, y: th.zeros_like(x).add_(y),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_with_views_and_writes_in_place_repeats_like_torch(seed):
    def run(state):
        rng, pool = np.random.default_rng(seed), list(state)
        for _ in range(16):
            pool.append(STEPS[rng.integers(len(STEPS))](*(pool[index] for index in rng.integers(len(pool), size=2))))
        return [each * 1 for each in pool[-6:]]

    ours = list(th.randn(3, 18, 18, generator=th.Generator().manual_seed(seed)))
    theirs = [each.clone() for each in ours]
    program, _ = compiled(partial(run, ours))
    for _ in range(2):
        th.testing.assert_close((program(), ours), (run(theirs), theirs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrong", [-20, 19, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, index: x.gather(0, index),
        lambda x, index: x[index],
        lambda x, index: x.index_select(0, index),
        lambda x, index: x.scatter_(0, index, 1.0),
        lambda x, index: x.scatter_add_(0, index, th.ones(19)),
    ],
)
def test_an_index_out_of_range_is_an_error_that_stops_the_program(use, wrong):
    room, index, weight = th.zeros(99), th.arange(19), th.zeros(3)
    program, _ = compiled(lambda: weight.add_(use(room[40:59], index).sum() + 1))
    index[17] = wrong
    with pytest.raises(IndexError, match="out of range"):
        program()
    assert not (weight.any() or room[:40].any() or room[59:].any())
    index[17] = 17
    assert program().all()


def test_the_index_of_a_nan_is_an_error():
    x, position = th.ones(5), th.ones(3)
    program, _ = compiled(lambda: x.gather(0, position.long()))
    position[1] = th.nan
    try:  # x86 makes the lowest integer of a NaN, and ARM makes 0.
        assert program().tolist() == [1, 1, 1] and not host().is_x86
    except IndexError:
        assert host().is_x86


def test_operators_without_a_native_form_run_in_torch_between_the_others():
    th.manual_seed(0)
    net, lstm, x = nn.Conv3d(2, 3, 2), nn.LSTM(8, 4), th.randn(5, 2, 3, 3, 3)
    weights = [*net.parameters(), *lstm.parameters()]

    def gradients():
        return th.autograd.grad(lstm(net(x * 2).relu().flatten(2))[0].sin().square().sum(), weights)

    program, _ = compiled(gradients)
    x.normal_()
    assert "convolution" in program.in_torch and "relu" not in program.in_torch
    th.testing.assert_close(program(), gradients())


def test_a_recording_draws_the_random_numbers_of_plain_calls():
    x = th.zeros(4, 20)

    def draw():
        return x.add_(th.rand_like(x) + th.randn(20) + th.randn_like(x.T).T + th.empty(4, 1).exponential_()).clone()

    th.manual_seed(0)
    expected = [draw() for _ in range(3)]
    th.manual_seed(0)
    x.zero_()
    first, replay = record(draw)
    th.testing.assert_close([first.clone(), replay().clone(), replay()], expected)


def wide_update():
    th.manual_seed(0)
    net = nn.Sequential(nn.Linear(70, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 333), nn.LayerNorm(333))
    x = th.randn(150, 70)
    return lambda: th.autograd.grad(net(x).log_softmax(-1).cumsum(-1).mean(), list(net.parameters()))


def test_the_numbers_depend_neither_on_the_threads_nor_on_their_timing():
    with training_runtime(threads=False):
        expected = compiled(wide_update())[0]()
        for n_threads in (2, 3):
            program, _ = compiled(wide_update(), n_threads)
            assert all(all(map(th.equal, program(), expected)) for _ in range(10))
    assert len(team.team._helpers) >= 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It needs fork.")
def test_a_forked_process_runs_its_parents_programs_and_compiles_its_own():
    def in_child():
        assert all(map(th.equal, program(), expected))
        assert_like_torch(partial(th.tanh, th.arange(3, dtype=th.int16)))

    with training_runtime(threads=False):
        program, _ = compiled(wide_update(), 2)
        expected = [each.clone() for each in program()]
        (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
    child.join(60)
    assert child.exitcode == 0


class Counting(Machine):
    n_compiled = 0

    def _compile(self, source):
        self.n_compiled += 1
        return super()._compile(source)


def n_compiled(folder):
    assert_like_torch(partial(th.exp, th.randn(5)), machine := Counting(host(), Cache(folder)))
    return machine.n_compiled


def test_a_second_run_compiles_nothing_unless_the_cache_is_damaged(tmp_path):
    first = n_compiled(tmp_path / "cache")
    assert first > 0 and n_compiled(tmp_path / "cache") == 0
    for file in (tmp_path / "cache").iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert n_compiled(tmp_path / "cache") == first and n_compiled(tmp_path / "cache") == 0


def test_a_cache_that_cannot_be_made_or_written_is_done_without(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (tmp_path / "file").touch()
    assert n_compiled(tmp_path / "file" / "cache") > 0
    monkeypatch.setattr(os, "replace", refuse)
    assert n_compiled(tmp_path / "cache") > 0 and not list((tmp_path / "cache").iterdir())


@pytest.mark.skipif(os.name == "nt", reason="It needs POSIX permissions.")
def test_no_code_is_read_from_a_folder_that_others_can_write_to(tmp_path):
    first = n_compiled(tmp_path / "cache")
    (tmp_path / "cache").chmod(0o777)
    assert n_compiled(tmp_path / "cache") == first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("triple", "processor"),
    [
        ("aarch64-unknown-linux-gnu", Processor("neoverse-n1", "+neon", False)),
        ("arm64-apple-darwin", Processor("apple-m1", "", False)),
        ("x86_64-pc-windows-msvc-elf", Processor("haswell", "+avx,+avx2,+fma", True)),
    ],
)
def test_the_kernels_compile_for_other_systems(triple, processor):
    class Collecting:
        def kernel(self, write, *variant):
            sources.add(write(processor, *variant))
            return 1

    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    sources, machine = {team.helper_source(processor)}, Collecting()
    machine.processor = processor
    compiled(wide_update(), 2, machine)
    target = llvm.Target.from_triple(triple).create_target_machine(processor.name, processor.features, jit=True)
    assert len(sources) > 20 and all(target.emit_object(llvm.parse_assembly(source)) for source in sources)
