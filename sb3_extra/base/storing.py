"""How a model is saved and loaded, and how its normalisation follows it to another environment."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.utils import get_system_info
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_extra.base.adapting import AdaptingAlgorithm
from sb3_extra.common.parts import Part
from sb3_extra.common.trees import map_leaves
from sb3_extra.envs.adapter import AnyEnv
from sb3_extra.saving import overrides
from sb3_extra.saving.environment import SavedEnvironment
from sb3_extra.saving.files import Target
from sb3_extra.saving.limits import MAX_SIZE, SizeLimit
from sb3_extra.saving.load import check_class, read_model
from sb3_extra.saving.migrations import FORMAT_VERSION, SavedModel
from sb3_extra.saving.read import open_model
from sb3_extra.saving.statistics import Statistics
from sb3_extra.saving.write import save_model

SelfAlgorithm = TypeVar("SelfAlgorithm", bound="StoringAlgorithm")


def _as_python(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class StoringAlgorithm(AdaptingAlgorithm):
    """The part of every algorithm that faces its files."""

    #: Whether ``self.env`` is where the episodes run, so that a checkpoint's state of it is worth restoring.
    resumes_mid_episode: ClassVar[bool] = True
    #: The checkpoints that this model goes on from. It may write after one of them.
    checkpoint_ids: tuple[str, ...] = ()
    #: Marks the checkpoints that are this very run's, and that it may delete. A zip doesn't hold it.
    checkpoint_owner: str | None = None
    #: What the last ``save`` recorded, or the zip that was loaded.
    _environment = SavedEnvironment()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._format_version = FORMAT_VERSION  # For a zip that SB3's own functions write, which has no manifest.
        super().__init__(*args, **kwargs)

    # Normalisation

    def get_statistics(self) -> Statistics | None:
        """Those of the environment's normalising wrappers, or without an environment those of the zip, if it tells."""
        saved = self._environment.statistics
        return saved if self.env is None else Statistics.of(self.env, saved)

    def _note_environment(self) -> None:
        """Record the environment as it is now. Other processes can't be asked for their statistics once they are closed."""
        if self.env is not None:
            self._environment = SavedEnvironment.of(self.env, self.get_statistics())

    def wrap_env(self, env: AnyEnv) -> VecEnv:
        """Any environment as this model sees its own: a ``VecEnv`` with its spaces, its masks and its normalisation.

        A ``VecNormalize`` that this adds follows the model's own, gathers nothing, and leaves the rewards as they are.
        """
        return super().wrap_env(self._with_normalizer(env, for_training=False))

    def _adapt(self, source: AnyEnv) -> VecEnv:
        env, statistics = super()._adapt(self._with_normalizer(source, for_training=True)), self.get_statistics()
        if statistics is not None and env is not self.env:
            statistics.check_wrappers(env, is_trained=self._n_updates > 0)
            if not statistics.is_blank:
                statistics.put_into(env)
        return env

    def _with_normalizer(self, source: AnyEnv, for_training: bool) -> VecEnv:
        """Add the ``VecNormalize`` that the environment lacks, if that was the last wrapper to change observations."""
        env, statistics = self.adapter.vectorize(source), self.get_statistics() or Statistics()
        if statistics.vec_normalize is None or statistics.after_vec_normalize or unwrap_vec_normalize(env) is not None:
            return env
        try:
            normalizer = statistics.wrap(env)
        except (KeyError, ValueError):  # The spaces differ, which `_adapt` explains.
            return env
        if not for_training:
            normalizer.training = normalizer.norm_reward = False
            own = self.get_vec_normalize_env()
            if normalizer.norm_obs and own is not None and own.observation_space == normalizer.observation_space:
                normalizer.obs_rms = own.obs_rms
        return normalizer

    # Saving

    def _parts(self) -> dict[str, Part]:
        """The parts whose state a zip holds, by names that are part of the file format. ``load`` sets it after the weights."""
        return {}

    def _excluded_save_params(self) -> list[str]:
        parts = set(map(id, self._parts().values()))
        held = [name for name, value in vars(self).items() if id(value) in parts]
        return [*super()._excluded_save_params(), *held, "checkpoint_owner"]

    def get_parameters(self) -> dict[str, dict]:
        # A NumPy scalar, say from `optimizer_kwargs` or a schedule, would stop torch's weights-only loader.
        states = super().get_parameters()
        return states | {name: map_leaves(_as_python, state) for name, state in states.items() if "param_groups" in state}

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write an SB3 zip with a manifest. An earlier file stays whole unless this succeeds."""
        self._note_environment()
        skipped = {*(exclude or ()), *self._excluded_save_params()} - {*(include or ())}
        save_model(self, path, skipped, self._environment, {name: part.get_state() for name, part in self._parts().items()})

    # Loading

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
        custom_objects = custom_objects or {}
        with open_model(path, max_size) as file:
            check_class(cls, file)
            if print_system_info:
                print("== CURRENT SYSTEM INFO ==")
                get_system_info()
                print("== SAVED MODEL SYSTEM INFO ==", file.system_info(), sep="\n")
            saved = read_model(cls, file, allow_pickle, custom_objects | kwargs)
        changes = overrides.collect(cls, saved.data, kwargs, custom_objects)
        model = cls(policy=(saved.data | changes)["policy_class"], env=None, device=device, _init_setup_model=False)
        model.set_up_from(saved, changes, env, force_reset, file.limit)
        return model

    def set_up_from(
        self, saved: SavedModel, changes: dict[str, Any], env: AnyEnv | None, force_reset: bool, limit: SizeLimit
    ) -> None:
        """The second half of ``load``. As in SB3, a model without networks is given its attributes, and is then set up.

        :param changes: The values that replace saved attributes.
        """
        data = saved.data | changes
        limit.check_content(data, saved.tensors)
        saved_env, part_states = data.pop("env", None), data.pop("_part_states", {})
        vars(self).update(data)
        if env is not None or saved_env is not None:
            try:
                self._take_env(saved_env if env is None else env, force_reset and env is not None)
            except ValueError as error:
                raise ValueError(f"`env` doesn't fit the model in {limit.file_name}. {error}") from None
        with limit.building_network(saved.tensors):
            self._setup_model()
        overrides.check_kept(changes, vars(self))
        tensors = overrides.with_new_options(saved.tensors, self.get_parameters()) if changes else saved.tensors
        self._set_tensors(tensors, limit.file_name)
        for name, part in self._parts().items():
            if name in part_states:
                part.set_state(part_states[name])
        self._on_load({name: saved.data.get(name) for name in changes})

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3. A zip may be of any format, and the environment also gets the normalisation that its policy had."""
        if isinstance(load_path_or_dict, dict):
            return super().set_parameters(load_path_or_dict, exact_match, device)
        with open_model(load_path_or_dict, math.inf) as file:
            # The attributes are read only to upgrade the weights, so this model's own stand in for any that need trust.
            own = dict.fromkeys(file.names) | vars(self)
            saved = read_model(type(self), file, False, own) if file.manifest else SavedModel(None, {}, file.tensors())
        statistics = saved.data.get("_environment", SavedEnvironment()).statistics
        if statistics is not None and self.env is not None:
            statistics.check_wrappers(self.env, is_trained=False)
        saved.tensors.pop("pytorch_variables", None)
        super().set_parameters(saved.tensors, exact_match, device)
        if statistics is not None:
            self._environment = dataclasses.replace(self._environment, statistics=statistics)
            if self.env is not None:
                statistics.put_into(self.env)

    def _set_tensors(self, tensors: dict[str, Any], file_name: str) -> None:
        variables = tensors.pop("pytorch_variables", None) or {}
        state_names, variable_names = self._get_torch_save_params()
        if tensors.keys() != set(state_names) or variables.keys() - set(variable_names):
            raise ValueError(
                f"{file_name} holds {sorted([*tensors, *variables])}, but a {type(self).__name__} saves {state_names}."
            )
        try:
            self.set_parameters(tensors, exact_match=True)
        except RuntimeError as error:
            raise ValueError(
                f"The weights in {file_name} don't fit. A setting that shapes the network can't change. {error}"
            ) from error
        for name, variable in variables.items():
            if variable is not None:
                own = recursive_getattr(self, name)
                own.data = variable.data.to(own.device)
        if self.use_sde:
            self.policy.reset_noise()  # type: ignore[operator]

    def _on_load(self, changed: Mapping[str, Any]) -> None:
        """The last step of ``load``. It applies, or refuses, each new setting that the saved weights or parts would overrule.

        :param changed: The settings that ``load`` was given, each with its saved value.
        """
        if self.ep_info_buffer is not None:
            self.ep_info_buffer = deque(self.ep_info_buffer, self._stats_window_size)
            self.ep_success_buffer = deque(self.ep_success_buffer or (), self._stats_window_size)
