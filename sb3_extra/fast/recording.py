"""Call a function of tensors once, and from then on do its work without Python: as native code, or as a CUDA graph."""

import gc
from collections.abc import Callable
from typing import Any

import torch as th

from sb3_extra.common.trees import map_leaves
from sb3_extra.native.program import Program, collector_paused
from sb3_extra.native.recording import Recording, alias

Function = Callable[[], Any]


def record(function: Function) -> tuple[Any, Function]:
    """Call a function on the CPU. Return its result, and what does the same again on the tensors as they are by then.

    For a function that looks at a value, that is the function itself.
    """
    recording = Recording(function)
    if not recording.can_replay:
        return recording.result, function
    program = Program(recording, th.get_num_threads())
    # The first call must round exactly as the later ones do, or a resumed run would part from the original.
    recording.undo()
    return program(), program


class Graphs:
    """Captures the CUDA graphs of one model, on a stream of their own: freeing a graph frees its stream's cuBLAS workspace."""

    def __init__(self, device: th.device) -> None:
        self.device, self.stream = device, th.cuda.Stream(device)

    def record(self, function: Function) -> tuple[Any, Function]:
        """:func:`record` on a GPU."""
        recording = Recording(function)
        # A graph would leave out the work on the CPU, where it needs no more than a constant number.
        touched = [each for call in recording.calls for each in call.changed + [new for new in call.made if new.dim()]]
        can_capture = recording.can_replay and len({each.device for each in touched}) <= 1
        return recording.result, self.capture(function) if can_capture else function

    def capture(self, function: Function) -> Function:
        """The function as a graph, or itself if that fails. It must have run before, and capturing doesn't run it."""
        graph = th.cuda.CUDAGraph()
        gc.collect()  # To free another graph during a capture is an error.
        try:
            with (
                collector_paused(),
                th.cuda.device(self.device),
                th.cuda.stream(self.stream),  # It restores the current stream, which a failed capture doesn't.
                th.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                result = map_leaves(alias, function())
        except RuntimeError:
            self._end_failed_capture()
            return function

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def _end_failed_capture(self) -> None:
        """The random generator refuses to draw outside a capture until one has ended well."""
        with th.cuda.device(self.device), th.cuda.graph(th.cuda.CUDAGraph(), stream=th.cuda.Stream(self.device)):
            th.zeros(1, device=self.device)
