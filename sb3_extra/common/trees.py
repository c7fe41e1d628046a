"""Nested tuples, lists and dictionaries."""

from collections.abc import Callable
from typing import Any


def flatten(tree: Any) -> list[Any]:
    """All that is inside nested tuples, lists and dictionaries."""
    found = []
    for part in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(part, (tuple, list, dict)):
            found += flatten(part)
        else:
            found.append(part)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, part) for key, part in tree.items()}
    if isinstance(tree, (tuple, list)):
        return getattr(tree, "_make", type(tree))([map_leaves(function, part) for part in tree])
    return function(tree)
