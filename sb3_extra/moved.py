"""Keep the module paths of earlier releases importable. Zips and pickles name classes by them."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

#: Each old module of ``sb3_extra``, and the modules that hold its contents today. A module that still exists has no
#: place here: it keeps each name that files hold, as an import or an alias.
MOVED: dict[str, tuple[str, ...]] = {
    "common.activations": ("common.nets.activations",),
    "common.actor_critic": ("common.nets.actor_critic",),
    "common.algorithm": ("common.base.algorithm",),
    "common.auto_learn": ("common.evaluation.auto_learn",),
    "common.bursts": ("common.exploration.bursts",),
    "common.export": ("common.saving.export",),
    "common.extractors": ("common.nets.extractors",),
    "common.finite": ("common.envs.finite",),
    "common.grid_policy": ("common.nets.grid_policy",),
    "common.learning_rates": ("common.base.learning_rates",),
    "common.masks": ("common.envs.masks",),
    "common.noise": ("common.exploration.noise",),
    "common.off_policy": ("common.base.off_policy",),
    "common.on_policy": ("common.base.on_policy",),
    "common.pixels": ("common.envs.pixels",),
}


def current_name(name: str) -> str:
    """Today's dotted name of a class, from any that it has had. Nothing outside this package is imported."""
    module, _, attribute = name.rpartition(".")
    for home in MOVED.get(module.removeprefix("sb3_extra."), ()):
        if hasattr(importlib.import_module(f"sb3_extra.{home}"), attribute):
            return f"sb3_extra.{home}.{attribute}"
    return name


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        is_old = name.startswith("sb3_extra.") and name.removeprefix("sb3_extra.") in MOVED
        return importlib.machinery.ModuleSpec(name, self) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        for home in reversed(MOVED[module.__name__.removeprefix("sb3_extra.")]):
            contents = vars(importlib.import_module(f"sb3_extra.{home}"))
            vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})


sys.meta_path.append(_OldModules())
