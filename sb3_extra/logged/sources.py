"""Open and write Minari's datasets."""

import inspect
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from torch.utils._pytree import tree_leaves

from sb3_extra.envs.translation import build, is_text, leaves, pick

#: ``(observation, action, reward, next_observation, terminated, truncated)``
Step = tuple[Any, Any, float, Any, bool, bool]


def import_minari() -> Any:
    try:
        import minari
    except ImportError as error:
        raise ImportError('Minari\'s datasets need the `data` extra. In the clone, run: pip install ".[data]"') from error
    return minari


def open_dataset(name: str) -> Any:
    """A local dataset, by its id. Nothing is downloaded, and nothing that it names is run."""
    minari = import_minari()
    if not (folder := minari.storage.get_dataset_path(name) / "data").is_dir():
        raise FileNotFoundError(
            f"{name!r} is neither a file nor a local Minari dataset. `minari list local` shows those, and "
            "`minari download ID` fetches one."
        )
    described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
    if not {"observation_space", "action_space"} <= described.keys():
        raise ValueError(
            f"The dataset {name!r} doesn't record its spaces, so Minari would run the code that it names to find them. If you "
            f"trust it, pass minari.load_dataset({name!r})."
        )
    return minari.load_dataset(name)


def check_same_actions(dataset: Any, space: spaces.Space) -> None:
    """Refuse a dataset whose actions have other bounds, since the same numbers then mean other things."""
    ours = dict(leaves(space))
    for path, part in leaves(dataset.action_space):
        own = ours.get(path)
        is_comparable = isinstance(part, spaces.Box) and isinstance(own, spaces.Box) and part.shape == own.shape
        if is_comparable and part.is_bounded() and not np.allclose([part.low, part.high], [own.low, own.high]):  # type: ignore[union-attr]
            raise ValueError(
                f"The dataset's actions are from {dataset.action_space}, and the model's from {space}. Use the environment "
                "of `dataset.recover_environment()`, or pass `list(dataset)` if the numbers mean the same in both."
            )


def new_dataset_folder(name: str) -> Path:
    """Where a dataset of this id would go."""
    minari = import_minari()
    if not (minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(name) and re.search(r"-v\d+$", name)):
        raise ValueError(f"A dataset's id is a name and a version, as in plant/agent-v0, which {name!r} is not.")
    if (folder := minari.storage.get_dataset_path(name)).exists():
        raise FileExistsError(f"{folder} exists. Choose another name or version, or run `minari delete {name}`.")
    return folder


def _storable(space: Any, items: Sequence[Any], keeps_bytes: bool) -> spaces.Space:
    """The space as Minari can store these items without loss.

    :param keeps_bytes: False for Minari 0.5.3, which turns every array of bytes into a JPEG.
    """
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _storable(space[key], [item[key] for item in items], keeps_bytes)) for key in space])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_storable(part, [item[at] for item in items], keeps_bytes) for at, part in enumerate(space))
    if is_text(space) and not isinstance(space, spaces.Text):  # Such as MiniGrid's missions.
        return spaces.Text(max(map(len, items)), min_length=0, charset="".join(sorted(set("".join(set(items))))))
    if space.dtype != np.uint8 or keeps_bytes or not space.shape:
        return space
    if isinstance(space, spaces.Box):
        return spaces.Box(space.low.astype(np.int16), space.high.astype(np.int16), dtype=np.int16)
    return spaces.MultiDiscrete(space.nvec, start=space.start)


def _batch(space: spaces.Space, items: Sequence[Any]) -> Any:
    def stack(path: Any, part: Any) -> Any:
        values = [pick(item, path) for item in items]
        return values if is_text(part) else np.array(values, part.dtype)

    return build(space, stack)


def _check_room(folder: Path, buffers: list[Any]) -> None:
    """HDF5 crashes the process when a write fails, so first write as much as it can need with its chunks and indexes."""
    arrays = [np.asarray(part) for part in tree_leaves(tuple(map(vars, buffers)), lambda part: isinstance(part, list))]
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(sum(3 * array.nbytes + 2**13 for array in arrays) // 2**20 + 1):
            file.write(bytes(2**20))


def write_dataset(
    name: str,
    episodes: Sequence[Sequence[Step]],
    observation_space: spaces.Space,
    action_space: spaces.Space,
    infos: Sequence[dict[str, np.ndarray]] | None = None,
    env_spec: EnvSpec | None = None,
    **metadata: str,
) -> None:
    """Write a local dataset whole, or not at all.

    :param infos: For each episode, arrays with a row for its start and one for each step.
    """
    minari, folder = import_minari(), new_dataset_folder(name)
    new_storage = minari.dataset.minari_storage.MinariStorage.new
    options = dict.fromkeys({"jpeg_encoding"} & inspect.signature(new_storage).parameters.keys(), False)
    seen = [[episode[0][0], *(step[3] for step in episode)] for episode in episodes]
    observation_space = _storable(observation_space, [obs for part in seen for obs in part], bool(options))
    action_space = _storable(action_space, [step[1] for episode in episodes for step in episode], bool(options))
    buffers = []
    for episode, obs, info in zip(episodes, seen, infos or [{}] * len(episodes), strict=True):
        _, actions, rewards, _, terminated, truncated = zip(*episode, strict=True)
        columns = {"observations": _batch(observation_space, obs), "actions": _batch(action_space, actions), "infos": info}
        columns |= {"rewards": np.array(rewards), "terminations": np.array(terminated), "truncations": np.array(truncated)}
        buffers.append(minari.data_collector.EpisodeBuffer(**columns))
    with tempfile.TemporaryDirectory(prefix=".", dir=minari.storage.get_dataset_path()) as scratch:
        _check_room(Path(scratch), buffers)
        (data := Path(scratch, "dataset", "data")).parent.mkdir()
        storage = new_storage(data, observation_space, action_space, env_spec, **options)
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, **metadata})
        storage.update_episodes(buffers)
        if (namespace := name.rpartition("/")[0]) and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        data.parent.rename(folder)
