"""rl-zoo's configs and experiments, and an Optuna search, for our algorithms and rl-zoo's own."""

import importlib
from typing import TYPE_CHECKING, Any

# Imported on first use, because importing rl_zoo3 takes seconds and patches Gymnasium's TimeLimit.
_HOMES = {"register": "stock", "tune": "tuning.search", "TuningResult": "tuning.results"}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from sb3_extra.zoo.stock import register as register
    from sb3_extra.zoo.tuning.results import TuningResult as TuningResult
    from sb3_extra.zoo.tuning.search import tune as tune


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
