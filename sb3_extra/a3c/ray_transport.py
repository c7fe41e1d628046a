"""Workers as Ray actors. They send gradients to the parent, which holds the optimizer, and get weights back."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_extra.a3c.protocol import Failure, Job, Lost, Orders, Report, dumps
from sb3_extra.a3c.store import Applier
from sb3_extra.a3c.worker import GradientWorker


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError('`backend="ray"` needs Ray. Install the `ray` extra, or: pip install ray') from error
    return ray


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For what Ray has no option for."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that are started meanwhile use 127.0.0.1, and contact nothing outside the machine.

    Left to itself, Ray finds its address by a route to 8.8.8.8. Even with the dashboard and usage statistics off, it
    starts a process that asks the clouds' metadata services where it runs, and it has no switch for that.
    """
    internals = import_ray()._private
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        with (
            _replaced(internals.ray_constants, "ENABLE_RAY_CLUSTER", False),
            _replaced(internals.node.Node, "start_api_server", lambda *args, **kwargs: None),
        ):
            yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _own_sessions() -> contextlib.AbstractContextManager[Any]:
    """A signal to the caller's process group doesn't reach the Ray that is started meanwhile, so she can save first.

    Only Linux ends Ray's processes with their parent. Elsewhere Ray does that through the group, so they must stay in it.
    """
    if sys.platform != "linux":
        return contextlib.nullcontext()
    services = import_ray()._private.services
    return _replaced(services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=True))


class RayWorker:
    """The actor. It returns its exceptions, so that whatever Ray raises means that the actor is gone."""

    worker: Any = None

    def work(self, index: int, message: bytes, weights: np.ndarray, buffers: np.ndarray, version: int) -> bytes:
        """:param message: The job at the first call, and orders from then on."""
        try:
            instructions = pickle.loads(message)
            if isinstance(instructions, Job):
                self.worker = GradientWorker(instructions)
            else:
                self.worker.adopt(instructions)
            update = self.worker.compute(th.tensor(weights), th.tensor(buffers), version)
            return dumps((self.worker.report([]), update))
        except Exception as error:
            return dumps(Failure(index, error))

    def close(self) -> None:
        if self.worker is not None:
            self.worker.close()


class RayTransport:
    """Uses the process's Ray if there is one, and leaves it running. Otherwise it joins or starts one until ``close``."""

    def __init__(self, applier: Applier, n_workers: int, address: str | None) -> None:
        self.ray, self.applier, self.store = import_ray(), applier, applier.store
        self.actors: dict[int, Any] = {}
        #: The worker of each call under way, oldest first.
        self.calls: dict[Any, int] = {}
        self.owns_ray = not self.ray.is_initialized()
        if self.owns_ray:
            try:
                self._connect(address or os.environ.get("RAY_ADDRESS"), n_workers)
            except BaseException:
                self.ray.shutdown()
                raise
        if (n_cpus := self.ray.cluster_resources().get("CPU", 0)) < n_workers:
            warnings.warn(
                f"The Ray cluster has {n_cpus:g} CPU(s) for {n_workers} workers. The rest will start when it grows.",
                stacklevel=2,
            )
        self.actor_class = self.ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(RayWorker)

    def _connect(self, address: str | None, n_workers: int) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        try:
            if address:
                self.ray.init(address, logging_level="WARNING")
                return
            with loopback_only(), _own_sessions():
                self.ray.init("local", num_cpus=n_workers, num_gpus=0, include_dashboard=False, logging_level="WARNING")
        finally:
            # Ray installs a handler that exits at once, which would cost the caller her last checkpoint.
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)

    def start(self, job: Job) -> None:
        if job.envs.pipes:
            raise ValueError("A SubprocVecEnv can't be sent to Ray's workers. Use a DummyVecEnv, an id or a factory.")
        message = job.dumps()
        self.actors[job.index] = self.actor_class.remote()
        self._call(job.index, message)

    def reply(self, index: int, orders: Orders) -> None:
        self._call(index, dumps(orders))

    def _call(self, index: int, message: bytes) -> None:
        weights, buffers = self.store.weights.numpy(), self.store.buffers.numpy()
        self.calls[self.actors[index].work.remote(index, message, weights, buffers, self.store.version())] = index

    def receive(self, timeout: float) -> tuple[int, Report | Failure | Lost] | None:
        ready, _ = self.ray.wait(list(self.calls), timeout=timeout)
        if not ready:
            return None
        index = self.calls.pop(ready[0])
        try:
            answer = pickle.loads(self.ray.get(ready[0]))
        except self.ray.exceptions.RayError as error:
            return index, Lost(f"was lost ({str(error).strip()})")
        if isinstance(answer, Failure):
            return index, answer
        report, update = answer
        report.staleness.append(self.applier.apply(index, update))
        return index, report

    def kill(self, index: int) -> None:
        self.calls = {call: worker for call, worker in self.calls.items() if worker != index}
        self.ray.kill(self.actors.pop(index))

    def close(self) -> None:
        try:
            closing = [actor.close.remote() for actor in self.actors.values()]
            self.ray.wait(closing, num_returns=len(closing), timeout=3.0)
        finally:
            for index in list(self.actors):
                self.kill(index)
            if self.owns_ray:
                self.ray.shutdown()
