"""How a model is saved and loaded."""

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th

from sb3_extra.common.base.adapting import AdaptingAlgorithm
from sb3_extra.common.envs.door import AnyEnv
from sb3_extra.common.saving.environment import SavedEnvironment
from sb3_extra.common.saving.files import Target
from sb3_extra.common.saving.load import load_as
from sb3_extra.common.saving.migrations import FORMAT_VERSION
from sb3_extra.common.saving.read import MAX_SIZE
from sb3_extra.common.saving.records import Part
from sb3_extra.common.saving.write import save_model

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="StoringAlgorithm")


def _without_numpy_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        value = copy.copy(value)  # Keeps the versions that torch attaches to a state_dict.
        value.update({key: _without_numpy_scalars(item) for key, item in value.items()})
    elif type(value) in (list, tuple):
        value = type(value)(map(_without_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


class StoringAlgorithm(AdaptingAlgorithm):
    """The part of every algorithm that faces its files."""

    #: What the last ``save`` recorded, or the zip that was loaded.
    _environment = SavedEnvironment()
    #: The checkpoints that this model goes on from.
    _checkpoint_ids: tuple[str, ...] = ()
    #: Whether ``self.env`` is where the episodes run, so that its state is worth restoring.
    _resumes_mid_episode: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._format_version = FORMAT_VERSION  # For a zip that SB3's own functions write, which has no manifest.
        super().__init__(*args, **kwargs)

    def _take_env(self, source: AnyEnv, force_reset: bool) -> None:
        is_first = self.env is None
        super()._take_env(source, force_reset)
        if is_first:
            assert self.env is not None
            self._environment.give_statistics(self.env)

    def get_parameters(self) -> dict[str, dict]:
        # A NumPy scalar, say in optimizer_kwargs, would stop torch's weights-only loader.
        return {name: _without_numpy_scalars(state) for name, state in super().get_parameters().items()}

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write an SB3 zip with a manifest. An earlier file stays whole unless this succeeds."""
        self._part_states = {name: part.get_state() for name, part in self._parts().items()}
        try:
            save_model(self, path, exclude, include)
        finally:
            del self._part_states

    def _on_load(self, changed: Iterable[str]) -> None:
        """The last step of ``load``, with the names of the settings that it was given."""

    def _parts(self) -> dict[str, Part]:
        """The parts whose state a zip holds, by names that are part of the file format. ``load`` sets it after the weights."""
        return {}

    def _excluded_save_params(self) -> list[str]:
        parts = set(map(id, self._parts().values()))
        return [*super()._excluded_save_params(), *(name for name, value in vars(self).items() if id(value) in parts)]

    @classmethod
    def load(  # type: ignore[override]
        cls: type[SelfAlgorithm],
        path: Target,
        env: AnyEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        *,
        allow_pickle: bool = False,
        max_size: float = MAX_SIZE,
        **kwargs: Any,
    ) -> SelfAlgorithm:
        """:func:`sb3_extra.load`, for a zip of this algorithm."""
        return load_as(cls, path, env, device, custom_objects, print_system_info, force_reset, allow_pickle, max_size, kwargs)
