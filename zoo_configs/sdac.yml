# SDAC. A task without an entry gets `default`, and a setting that an entry leaves out has the constructor's default.

default:
  # Measured as the constructor's defaults: see docs/results.md
  policy: MlpPolicy
  n_timesteps: 100_000

BipedalWalkerHardcore-v3:
  # Measured with 0.1.0: two hours scored 27, where 300 is solved. It is the task of SDAC's paper, with the published update.
  # A fall costs 100, which teaches the walker to stand still. The bonus gives most of that back in training.
  policy: MlpPolicy
  n_timesteps: 2_500_000
  learning_rate: lin_0.0007
  buffer_size: 1_000_000
  learning_starts: 10_000
  batch_size: 256
  gradient_steps: 2
  n_steps: 3
  n_bins: 7
  entropy_floor: [0.7, 0.4]
  terminal_bonus: 90
  policy_kwargs: dict(net_arch=[256, 256])

FetchReach-v4:
  # Measured on seed 0: nine episodes in ten succeed after 2,000 steps.
  # From gymnasium-robotics. Its reward is sparse and has a goal, which is what hindsight is for.
  policy: MultiInputPolicy
  n_timesteps: 20_000
  replay_buffer_class: HerReplayBuffer
  gamma: 0.95
