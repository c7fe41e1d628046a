"""The kernels that run other kernels: one after the other, or side by side on several threads.

A thread that helps watches one slot, which holds 0 while it is free, a call that is on offer, or 1 while that call runs.
The thread that made an offer takes it back if nobody has begun it, so a helper that is late or missing changes nothing.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch as th

from sb3_extra.native.machine import ENTRY, Machine, Processor

#: Calls a kernel without the interpreter's lock.
Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
#: Words from one slot to the next, so that no two share a cache line.
SLOT = 16
MOST_THREADS = 16

# A call is two words: a kernel, and the address of its arguments.
_CALL = """
define private void @call(ptr %call) alwaysinline nounwind {
  %function = load ptr, ptr %call
  %second = getelementptr ptr, ptr %call, i64 1
  %arguments = load ptr, ptr %second
  call void %function(ptr %arguments)
  ret void
}"""


def _with_pause(processor: Processor, source: str) -> str:
    pause = "call void @llvm.x86.sse2.pause()" if processor.is_x86 else "fence seq_cst"
    return source.replace("PAUSE", pause) + _CALL + "\ndeclare void @llvm.x86.sse2.pause()" * processor.is_x86


def sequence_source(_: Processor) -> str:
    """The arguments are the error flag's address and the calls, which end with a 0. It stops at an error."""
    return f"""
define void {ENTRY}(ptr %arguments) nounwind {{
entry:
  %error = load ptr, ptr %arguments
  %first = getelementptr ptr, ptr %arguments, i64 1
  br label %look
look:
  %call = phi ptr [%first, %entry], [%next, %run]
  %function = load ptr, ptr %call
  %is_call = icmp ne ptr %function, null
  %flag = load volatile i8, ptr %error
  %is_fine = icmp eq i8 %flag, 0
  %goes_on = and i1 %is_call, %is_fine
  br i1 %goes_on, label %run, label %end
run:
  call void @call(ptr %call)
  %next = getelementptr ptr, ptr %call, i64 2
  br label %look
end:
  ret void
}}{_CALL}"""


def side_by_side_source(processor: Processor) -> str:
    """The arguments are where the slots' address is kept, the number of calls (2 or more), and the calls."""
    source = f"""
define void {ENTRY}(ptr %arguments) nounwind {{
entry:
  %holder = load ptr, ptr %arguments
  %slots = load ptr, ptr %holder
  %second = getelementptr i64, ptr %arguments, i64 1
  %count = load i64, ptr %second
  %calls = getelementptr i64, ptr %arguments, i64 2
  br label %offer
offer:
  %i = phi i64 [1, %entry], [%i_next, %offer]
  %offered = getelementptr [2 x ptr], ptr %calls, i64 %i
  %offered_slot = getelementptr [{SLOT} x i64], ptr %slots, i64 %i
  store atomic ptr %offered, ptr %offered_slot release, align 8
  %i_next = add i64 %i, 1
  %offers_more = icmp slt i64 %i_next, %count
  br i1 %offers_more, label %offer, label %own
own:
  call void @call(ptr %calls)
  br label %collect
collect:
  %j = phi i64 [1, %own], [%j_next, %collected]
  %call = getelementptr [2 x ptr], ptr %calls, i64 %j
  %slot = getelementptr [{SLOT} x i64], ptr %slots, i64 %j
  %swap = cmpxchg ptr %slot, ptr %call, ptr null acquire acquire
  %is_left = extractvalue {{ptr, i1}} %swap, 1
  br i1 %is_left, label %take_back, label %wait
take_back:
  call void @call(ptr %call)
  br label %collected
wait:
  PAUSE
  %state = load atomic i64, ptr %slot acquire, align 8
  %is_done = icmp eq i64 %state, 0
  br i1 %is_done, label %collected, label %wait
collected:
  %j_next = add i64 %j, 1
  %collects_more = icmp slt i64 %j_next, %count
  br i1 %collects_more, label %collect, label %end
end:
  ret void
}}"""
    return _with_pause(processor, source)


def helper_source(processor: Processor) -> str:
    """The argument is a slot. It returns once that has been empty for some tenths of a millisecond."""
    source = f"""
define void {ENTRY}(ptr %slot) nounwind {{
entry:
  br label %look
look:
  %idle = phi i64 [0, %entry], [0, %run], [%longer, %rest]
  %state = load atomic i64, ptr %slot monotonic, align 8
  %is_offer = icmp ugt i64 %state, 1
  br i1 %is_offer, label %claim, label %rest
claim:
  %swap = cmpxchg ptr %slot, i64 %state, i64 1 acquire monotonic
  %is_mine = extractvalue {{i64, i1}} %swap, 1
  br i1 %is_mine, label %run, label %rest
run:
  %call = inttoptr i64 %state to ptr
  call void @call(ptr %call)
  store atomic i64 0, ptr %slot release, align 8
  br label %look
rest:
  PAUSE
  %longer = add i64 %idle, 1
  %stays = icmp slt i64 %longer, 50000
  br i1 %stays, label %look, label %end
end:
  ret void
}}"""
    return _with_pause(processor, source)


def flushes_denormals() -> bool:
    """Whether this thread does."""
    return sys.float_info.min / 2 == 0


class Team:
    """The helping threads of a process. One program at a time has them."""

    def __init__(self) -> None:
        self._slots, self._lock = np.zeros((MOST_THREADS, SLOT), np.int64), threading.Lock()
        self._pool = ThreadPoolExecutor(MOST_THREADS, "sb3-extra", th.set_flush_denormal, (True,))
        self._helpers: dict[int, Future] = {}
        self._address = self._slots.ctypes.data

    def run(self, machine: Machine, n_threads: int, program: Callable[[int | None], None]) -> None:
        """Call ``program`` with the address of the slots that helpers watch, or with None if it has to work alone."""
        # A result must not depend on which thread computed it, and the helpers flush denormals.
        if not flushes_denormals() or not self._lock.acquire(blocking=False):
            program(None)
            return
        try:
            for index in range(1, n_threads):
                if index not in self._helpers or self._helpers[index].done():
                    helper = Kernel(machine.kernel(helper_source))
                    self._helpers[index] = self._pool.submit(helper, self._address + 8 * SLOT * index)
            program(self._address)
        finally:
            self._lock.release()


team = Team()
if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=team.__init__)  # type: ignore[misc]
