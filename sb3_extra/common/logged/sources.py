"""Minari's datasets as lists of steps, and back."""

import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_extra.common.envs.translation import build, is_text, pick

#: ``(observation, action, reward, next_observation, terminated, truncated)``
Step = tuple[Any, Any, float, Any, bool, bool]


def import_minari() -> Any:
    try:
        import minari
    except ImportError as error:
        raise ImportError('Minari\'s datasets need the `data` extra. In the clone, run: pip install ".[data]"') from error
    return minari


def open_dataset(name: str) -> Any:
    """A local dataset, by its id. Nothing is downloaded."""
    minari = import_minari()
    if not (minari.storage.get_dataset_path(name) / "data").is_dir():
        raise FileNotFoundError(
            f"{name!r} is neither a saved replay buffer nor a local Minari dataset. `minari list local` shows those, and "
            "`minari download ID` fetches one."
        )
    return minari.load_dataset(name)


def new_dataset_folder(name: str) -> Path:
    """Where a dataset of this id would go. Minari checks the id only once it has made the folder."""
    minari = import_minari()
    if not (minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(name) and re.search(r"-v\d+$", name)):
        raise ValueError(f"A dataset's id is a name and a version, as in plant/agent-v0, which {name!r} is not.")
    if (folder := minari.storage.get_dataset_path(name)).exists():
        raise FileExistsError(f"{folder} exists. Choose another name or version, or run `minari delete {name}`.")
    return folder


def _item(space: spaces.Space, batch: Any, index: int) -> Any:
    return build(space, lambda path, _: pick(batch, path)[index])


def dataset_episodes(dataset: Any) -> Iterator[list[Step]]:
    for episode in dataset.iterate_episodes():
        obs = [_item(dataset.observation_space, episode.observations, index) for index in range(len(episode) + 1)]
        actions = [_item(dataset.action_space, episode.actions, index) for index in range(len(episode))]
        yield list(zip(obs, actions, episode.rewards, obs[1:], episode.terminations, episode.truncations, strict=False))


def _batch(space: spaces.Space, items: Sequence[Any]) -> Any:
    def stack(path: Any, part: Any) -> Any:
        values = [pick(item, path) for item in items]
        return values if is_text(part) else np.array(values, part.dtype)

    return build(space, stack)


def write_dataset(
    name: str, episodes: Sequence[Sequence[Step]], observation_space: spaces.Space, action_space: spaces.Space, **details: Any
) -> None:
    """:param details: More arguments of Minari's ``create_dataset_from_buffers``."""
    minari, buffers = import_minari(), []
    for episode in episodes:
        obs, actions, rewards, next_obs, terminated, truncated = map(list, zip(*episode, strict=True))
        buffers.append(
            minari.data_collector.EpisodeBuffer(
                observations=_batch(observation_space, [*obs, next_obs[-1]]),
                actions=_batch(action_space, actions),
                rewards=rewards,
                terminations=terminated,
                truncations=truncated,
            )
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is (set to )?None")  # The author and such, for a dataset that is published.
        minari.create_dataset_from_buffers(
            name, buffers, observation_space=observation_space, action_space=action_space, jpeg_encoding=False, **details
        )
