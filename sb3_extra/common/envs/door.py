"""The earlier name of ``adapter``."""

from sb3_extra.common.envs.adapter import AnyEnv, flat_observations, make_member, vectorize, warn_of_text

__all__ = ["AnyEnv", "flat_observations", "make_member", "vectorize", "warn_of_text"]
