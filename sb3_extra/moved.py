"""Keep the modules that stored files name importable, for plain ``pickle`` and SB3's own loader."""

import importlib.abc
import importlib.machinery
import pkgutil
import sys
from types import ModuleType
from typing import Any


class _OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Comes last among the finders, so it is asked only for a module that doesn't exist."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("sb3_extra."):
            return None
        from sb3_extra.saving.migrations.chain import MOVED, PLAIN

        is_old = any(f"{old}.".startswith(f"{name}.") or name.startswith(f"{old}.") for old in (*MOVED, *PLAIN))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        from sb3_extra.saving.migrations.chain import current_name, plain_class

        def find(name: str) -> Any:
            path = f"{module.__name__}.{name}"
            if name.startswith("__") or not (plain_class(path) or current_name(path) != path):
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return plain_class(path) or pkgutil.resolve_name(":".join(current_name(path).rsplit(".", 1)))

        vars(module)["__getattr__"] = find


sys.meta_path.append(_OldModules())
