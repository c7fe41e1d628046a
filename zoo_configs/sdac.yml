# SDAC. A task without an entry gets `default`, and a setting that an entry leaves out has the constructor's default.

default:
  # Measured as the constructor's defaults: see docs/results.md
  policy: MlpPolicy
  n_timesteps: 100_000

BipedalWalkerHardcore-v3:
  # Measured on seed 0: see docs/results.md
  # A fall costs 100, which teaches the walker to stand still. The bonus gives most of that back in training.
  policy: MlpPolicy
  n_timesteps: 1_300_000
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 3
  buffer_size: 1_000_000
  terminal_bonus: 90

FetchReach-v4:
  # Measured on seed 0: nine episodes in ten succeed after 2,000 steps.
  # From gymnasium-robotics. Its reward is sparse and has a goal, which is what hindsight is for.
  policy: MultiInputPolicy
  n_timesteps: 20_000
  replay_buffer_class: HerReplayBuffer
  gamma: 0.95
