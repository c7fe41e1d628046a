"""A3C's settings. Its constructor says what each means."""

from dataclasses import dataclass
from typing import Annotated, Literal

from sb3_extra.base.on_policy import PolicyGradientSettings
from sb3_extra.common.settings import FIXED, Share, integer, number

#: These can change between two calls of ``learn``, but not within one.
OF_THE_WORKERS = ("n_workers", "backend", "ray_address", "start_method", "shortcuts")


@dataclass(frozen=True, kw_only=True)
class A3CSettings(PolicyGradientSettings):
    n_steps: Annotated[int, integer(1)]
    gae_lambda: Share
    use_rms_prop: Annotated[bool, FIXED]
    rms_prop_eps: Annotated[float, number(0, above=True), FIXED]
    staleness_tolerance: Annotated[float | None, number(0, above=True)]
    n_workers: Annotated[int | None, integer(1)]
    backend: Literal["local", "ray"]
    ray_address: str | None
    start_method: Literal["fork", "spawn"] | None
    max_restarts: Annotated[int, integer(0)]
    worker_timeout: Annotated[float | None, number(0, above=True)]
