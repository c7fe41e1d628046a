from sb3_extra.common.risk.distribution import DistributionalAlgorithm  # noqa: F401  TRANSITIONAL
