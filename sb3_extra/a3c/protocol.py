"""What the parent and its workers say to each other, whichever transport carries it."""

import contextlib
import io
import pickle
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_extra.a3c.envs import EnvShare
from sb3_extra.a3c.settings import A3CSettings
from sb3_extra.a3c.statistics import Moments
from sb3_extra.envs.adapter import Adapter
from sb3_extra.envs.copies import EnvPickler
from sb3_extra.envs.dict_obs import join_obs, take_rows


class WorkerError(RuntimeError):
    """A worker raised an exception, whose traceback is the message, or was lost too often."""


@dataclass
class Orders:
    """The parent's answer to a report. Schedules and a callback's changes reach the workers this way.

    :param settings: The model's, with the present learning rate as a number.
    :param scaling: The policy's own statistics of observations and rewards, over all reports.
    """

    settings: A3CSettings
    num_timesteps: int
    steps_left: int
    statistics: list[Moments]
    scaling: list[np.ndarray]


class _Pickler(EnvPickler):
    """Pickles a policy for the CPU, with all its hooks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ResultsWriter):
            return object, ()  # Any placeholder will do for a monitor's open file, since the worker puts a relay there.
        if isinstance(value, nn.Parameter):
            return _rebuild_parameter, (value.data, value.requires_grad, list((value._backward_hooks or {}).values()))
        if isinstance(value, th.Tensor):
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(value, th.optim.Optimizer):
            hooks = {name: part for name, part in vars(value).items() if name.startswith("_optimizer_step_")}
            return object.__new__, (type(value),), value.__getstate__() | hooks
        return super().reducer_override(value)


def _rebuild_parameter(data: th.Tensor, requires_grad: bool, hooks: list[Any]) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad)
    for hook in hooks:
        parameter.register_hook(hook)
    return parameter


def _pickle(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def copy_to_cpu(policy: ActorCriticPolicy) -> ActorCriticPolicy:
    return pickle.loads(_pickle(policy))


@dataclass
class Job:
    """All that a new worker needs.

    :param policy: The model's own, with its layers, hooks and optimizer, on the CPU. The worker's process gets a copy.
    """

    index: int
    seed: int
    envs: EnvShare
    policy: ActorCriticPolicy
    adapter: Adapter
    orders: Orders

    def dumps(self) -> bytes:
        try:
            return _pickle(self)
        except Exception as error:
            raise ValueError(
                f"The environment or the policy can't be sent to a worker: {error.args[0] if error.args else error!r}. "
                "Pass an id or a function that makes the environment, so that each worker builds its own."
            ) from error


class Steps(NamedTuple):
    """Transitions, one in each row, under the names that SB3's callbacks find in ``locals``."""

    actions: np.ndarray
    clipped_actions: np.ndarray
    new_obs: Any
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    env_indices: np.ndarray

    @classmethod
    def join(cls, parts: list["Steps"]) -> "Steps":
        columns = dict(zip(cls._fields, zip(*parts, strict=True), strict=True))
        infos = [info for part in columns.pop("infos") for info in part]
        return cls(infos=infos, **{name: join_obs(column) for name, column in columns.items()})

    def since(self, start: int) -> "Steps":
        return Steps(*(take_rows(column, slice(start, None)) for column in self))


@dataclass
class Report:
    """What a worker has done since its last report.

    :param losses: The policy loss, value loss and entropy of the last rollout.
    :param staleness: For each gradient, how many others were applied between reading the weights and applying it.
    :param statistics: The samples that it added to each of the wrappers' running statistics.
    :param monitor_rows: What its monitors would have written, and to which file.
    """

    steps: Steps
    losses: list[float]
    staleness: list[int]
    statistics: list[list[Moments]]
    monitor_rows: list[tuple[int, dict[str, Any]]]


def dumps(message: Any) -> bytes:
    """Classes go by name where they have one, so that the parent gets its own."""
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(message)


class Failure:
    """An exception on its way from a worker to the caller."""

    def __init__(self, index: int, error: BaseException) -> None:
        self.text = f"A3C worker {index} failed.\n\n{''.join(traceback.format_exception(error))}"
        self.pickled = b""
        with contextlib.suppress(Exception):
            self.pickled = dumps(error)

    def reraise(self) -> NoReturn:
        """Raise the same exception, with the worker's traceback as its cause."""
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception):
            raise WorkerError(self.text)
        raise error from WorkerError(self.text)


class Lost(NamedTuple):
    """A worker ended without a word."""

    reason: str
