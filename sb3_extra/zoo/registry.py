"""Make our algorithms known to rl_zoo3, and find any algorithm by its name there."""

import importlib
from typing import Any

from rl_zoo3.utils import ALGOS

from sb3_extra.common.checks import nearest
from sb3_extra.registry import ALGORITHMS


def add_algorithms() -> None:
    for name, entry in ALGORITHMS.items():
        ALGOS[name] = getattr(importlib.import_module(entry.module), entry.class_name)


def find_algorithm(algo: str | type[Any]) -> str:
    """rl-zoo's name for a class, or for a name in any letter case."""
    add_algorithms()
    if not isinstance(algo, str):
        for name, cls in ALGOS.items():
            if cls is algo:
                return name
        raise ValueError(f"rl-zoo doesn't know {algo!r}. Add it first: rl_zoo3.ALGOS['my_name'] = MyAlgorithm.")
    spellings = {name.lower().replace("_", ""): name for name in ALGOS}
    if (found := spellings.get(algo.lower().replace("_", "").replace("-", ""))) is None:
        raise ValueError(f"There is no algorithm {algo!r}.{nearest(algo, ALGOS)} The choices are {', '.join(sorted(ALGOS))}.")
    return found
