# SDAC. A task without an entry gets `default`, and a setting that an entry leaves out has the constructor's default.

default:
  # Measured as the constructor's defaults: see docs/results.md
  policy: MlpPolicy
  n_timesteps: 100_000

BipedalWalkerHardcore-v3:
  # Not measured.
  # A fall costs 100, which teaches the walker to stand still. The bonus gives most of that back in training.
  policy: MlpPolicy
  n_timesteps: 1_300_000
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 3
  buffer_size: 1_000_000
  terminal_bonus: 90
