"""The care that a CUDA capture needs, with stand-ins for ``torch.cuda``, so that it is tested without a GPU too."""

import contextlib
import gc
from types import SimpleNamespace

import pytest
import torch as th

from sb3_extra.fast.recording import Graphs


@pytest.fixture
def captures(monkeypatch):
    @contextlib.contextmanager
    def graph(_, stream, **__):
        seen.append(SimpleNamespace(stream=stream, could_collect=gc.isenabled()))
        yield

    seen = []
    monkeypatch.setattr(th.cuda, "graph", graph)
    monkeypatch.setattr(th.cuda, "Stream", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(th.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    for name in ("device", "stream"):
        monkeypatch.setattr(th.cuda, name, contextlib.nullcontext)
    return seen


def test_each_model_captures_on_a_stream_of_its_own_device_with_the_collector_off(captures):
    devices = [th.device("cuda:1")] * 2
    for device in devices:
        Graphs(device).record(th.ones(2).neg)
    assert [each.stream.device for each in captures] == devices and captures[0].stream is not captures[1].stream
    assert gc.isenabled() and not any(each.could_collect for each in captures)


def test_a_function_whose_capture_fails_is_simply_called(captures):
    def function():
        if captures:
            raise RuntimeError("operation not permitted when stream is capturing")
        return th.ones(2)

    result, replay = Graphs(th.device("cpu")).record(function)
    assert result.tolist() == [1, 1] and replay is function and gc.isenabled()
