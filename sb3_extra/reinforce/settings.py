"""REINFORCE's settings. Its constructor says what each means."""

from dataclasses import dataclass
from typing import Annotated, Literal

from sb3_extra.base.on_policy import PolicyGradientSettings
from sb3_extra.common.settings import Share, integer


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(PolicyGradientSettings):
    n_episodes: Annotated[int | None, integer(1)]
    baseline: Literal["value", "mean"] | None
    episode_weighting: Literal["steps", "equal"]
    backward_separately: bool
    entropy_decay: Share
    max_episode_length: Annotated[int | None, integer(1)]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.baseline == "mean" and self.n_episodes == 1:
            raise ValueError('`baseline="mean"` compares episodes with each other, so `n_episodes` must be at least 2.')
