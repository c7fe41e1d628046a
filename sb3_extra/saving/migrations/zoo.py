"""Configs, as files and studies hold them."""

from dataclasses import dataclass
from typing import Any

from sb3_extra.saving.migrations.chain import step, upgrade

_DQN_RATES = {"extra_dqn": 1e-4} | dict.fromkeys(["double_dqn", "dueling_dqn", "dueling_double_dqn", "rainbow"], 2e-3)
_OF_THE_PUBLISHED_UPDATE = ("action_embedding", "entropy_floor", "exploration_modes", "exploration_interval", "novelty_rate")


@dataclass
class SavedConfig:
    """
    :param algorithm: Its name in rl-zoo.
    :param is_dated: Whether its format is known. If not, it goes through every step, which must leave today's lines alone.
    """

    algorithm: str
    settings: dict[str, Any]
    is_dated: bool


@step(2, SavedConfig)
def _decay_becomes_a_schedule(saved: SavedConfig) -> None:
    if saved.algorithm in _DQN_RATES and (decay := float(saved.settings.pop("learning_rate_decay", None) or 0)):
        rate = str(saved.settings.get("learning_rate") or _DQN_RATES[saved.algorithm])
        if not rate.startswith("lin"):
            saved.settings["learning_rate"] = f"lin_{rate}_to_{float(rate) * (1 - decay):g}"


@step(2, SavedConfig)
def _sdac_names_its_update(saved: SavedConfig) -> None:
    """Any of the published update's arguments selected it, and so did a fixed temperature."""
    settings = saved.settings
    if saved.algorithm == "sdac":
        if settings.get("action_embedding") in ("auto", "value"):
            del settings["action_embedding"]
        is_fixed = saved.is_dated and isinstance(settings.get("ent_coef"), int | float)
        if is_fixed or any(settings.get(name) is not None for name in _OF_THE_PUBLISHED_UPDATE):
            settings.setdefault("update", "published")


@step(2, SavedConfig)
def _drop_the_parts_that_are_gone(saved: SavedConfig) -> None:
    if saved.algorithm in ("sdac", *_DQN_RATES):
        saved.settings.pop("batch_norm" if saved.algorithm == "sdac" else "burst_when_stuck", None)
    if saved.algorithm == "sdac" and saved.settings.get("burst_rate", 0) is None:
        del saved.settings["burst_rate"]


@step(2, SavedConfig)
def _scaling_by_the_extremes_gets_its_name(saved: SavedConfig) -> None:
    if saved.is_dated and saved.algorithm in ("sdac", *_DQN_RATES) and saved.settings.get("normalize_observations") is True:
        saved.settings["normalize_observations"] = "range"


def upgrade_config(algorithm: str, settings: dict[str, Any], version: int | None = None) -> dict[str, Any]:
    """:param version: The format, if it is known. A config file tells none."""
    upgrade(saved := SavedConfig(algorithm, dict(settings), version is not None), version or 1)
    return saved.settings


def study_format(attributes: dict[str, Any]) -> int:
    """The format of the configs in a study with these user attributes."""
    return attributes.get("format", 2)
