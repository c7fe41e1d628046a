"""Find the class of the model in a zip, and read its content in today's format."""

from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_extra.saving.codec import revived
from sb3_extra.saving.files import Target
from sb3_extra.saving.known import algorithm_class, algorithm_name, check_attributes, imported_class
from sb3_extra.saving.limits import MAX_SIZE
from sb3_extra.saving.migrations import SavedModel, upgrade
from sb3_extra.saving.read import DERIVED, ModelFile, open_model
from sb3_extra.saving.schedules import UnreadSchedule


def load(path: Target, *args: Any, allow_pickle: bool = False, max_size: float = MAX_SIZE, **kwargs: Any) -> Any:
    """Open the zip of any of this package's algorithms, or of SB3's DQN, with the class that saved it.

    It takes the arguments of SB3's ``load``, such as ``env``, ``device`` and ``custom_objects``, and these:

    :param allow_pickle: Trust the file, and run the code that it holds. Otherwise a class of your own is found among those
        that are already imported, and any other custom part must come in ``custom_objects``.
    :param max_size: The most bytes to which the zip may unpack, and that the arrays or the network that it describes may take.
    :param kwargs: Settings to change, by their names in the constructor.
    """
    with open_model(path, max_size) as file:
        cls = _saved_class(file)
    return cls.load(path, *args, allow_pickle=allow_pickle, max_size=max_size, **kwargs)


def _refuse_other_libraries(file: ModelFile) -> None:
    if not file.manifest and file.algorithm is None:
        raise ValueError(
            f"{file.name} was saved by another library's algorithm (its policy is from {file.policy_module}). Open it with "
            "that class."
        )


def _saved_class(file: ModelFile) -> Any:
    _refuse_other_libraries(file)
    saved, subclass = file.algorithm, file.manifest.get("subclass")
    found = saved and algorithm_class(saved)
    if found and subclass:
        module, _, name = subclass.rpartition(".")
        found = imported_class(module, name, (found,))
    if not found:
        raise ValueError(
            f"{file.name} was saved by {subclass}, a custom subclass, which is never imported on a file's word. Call "
            f"that class's `load`{f', or `{saved}.load` to do without it' if saved else ''}."
        )
    return found


def check_class(cls: type, file: ModelFile) -> None:
    """Refuse a zip that holds another algorithm than this class."""
    saved, subclass, asked = file.algorithm, file.manifest.get("subclass"), algorithm_name(cls)
    if asked:
        _refuse_other_libraries(file)
    if saved and asked:
        held, wanted = algorithm_class(saved), algorithm_class(asked)
        # Without a manifest, a preset can't be told from its base.
        fits = issubclass(held, wanted) or (not file.manifest and "double_q" in file.names and issubclass(wanted, held))
    else:
        fits = saved == asked or not file.manifest
    if not fits:
        fix = "Call that class's `load`" if subclass else "Use `sb3_extra.load`, which finds the class"
        raise ValueError(f"{file.name} holds a {subclass or saved}, not a {cls.__name__}. {fix}.")


def read_model(cls: type, file: ModelFile, allow_pickle: bool, given: dict[str, Any]) -> SavedModel:
    """The zip's content in today's format.

    :param given: The attributes that the caller replaces, and that therefore need no trust.
    """
    family = next((base.__name__ for base in reversed(cls.__mro__) if algorithm_name(base)), None)
    saved = SavedModel(family, file.attributes(allow_pickle, given), file.tensors())
    upgrade(saved, file.version)
    saved.data = {name: revived(value) for name, value in saved.data.items() if name not in ("device", "_format_version")}
    if not allow_pickle:
        check_attributes(cls, saved.data.keys() - given.keys())
    return saved


def safe_objects(cls: type[BaseAlgorithm], path: Target, given: dict[str, Any] | None = None) -> dict[str, Any]:
    """The ``custom_objects`` with which SB3's own ``load`` unpickles nothing, for an algorithm of another library.

    :param given: The settings that replace the saved ones, which are then not read.
    """
    with open_model(path) as file:
        given = {name: value for name, value in (given or {}).items() if name in file.names}
        data = file.attributes(False, given) | dict.fromkeys(file.names & DERIVED, UnreadSchedule("learning_rate"))
        file.tensors()  # This checks their size.
        check_attributes(cls, file.names)
        return dict.fromkeys(file.names) | data | given
