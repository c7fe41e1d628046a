"""The steps for the files of A3C and REINFORCE."""

from typing import Any

from sb3_extra.saving.migrations.chain import MOVED, step

MOVED["sb3_extra.a3c.envs.TemplateVecEnv"] = "sb3_extra.common.envs.pixels.WindowVecEnv"


@step(1, "sb3_extra.a3c.envs.TemplateVecEnv")
def _single_environment(attributes: dict[str, Any]) -> None:
    """Checkpoints of format 1 held A3C's single environment in a class of its own."""
    if "factory" in attributes:
        attributes.update(is_single=True, source=attributes.pop("factory"))
