"""All that is known of earlier file formats. Each module here adds its steps to the one chain, which ``chain`` runs."""

# ruff: noqa: F401
import importlib
import pkgutil

from sb3_extra.saving.migrations import base  # Its steps come first.
from sb3_extra.saving.migrations.chain import FORMAT_VERSION, SavedModel, upgrade, upgrade_attributes

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
