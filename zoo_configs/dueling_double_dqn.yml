# DuelingDoubleDQN. A setting that an entry leaves out has the constructor's default.

default: &default
  # Not measured
  policy: MlpPolicy
  n_timesteps: 200_000

# Classic control

CartPole-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *default
  n_timesteps: 100_000

Acrobot-v1:
  # Not measured
  <<: *default
  n_timesteps: 100_000

MountainCar-v0:
  # Not measured
  <<: *default
  n_timesteps: 120_000

# Box2D

LunarLander-v3:
  # Not measured
  <<: *default
  n_timesteps: 200_000

# MinAtar, which has no time limit of its own

MinAtar/Breakout-v1: &minatar
  # Not measured
  policy: CnnPolicy
  n_timesteps: 1_000_000
  env_kwargs:
    max_episode_steps: 10_000
  learning_rate: 0.0005
  gamma: 0.99
  burst_rate: 0.0
  buffer_size: 100_000
  learning_starts: 5000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  tau: 1.0
  target_update_interval: 1000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01

MinAtar/Asterix-v1:
  # Not measured
  <<: *minatar

MinAtar/Freeway-v1:
  # Not measured
  <<: *minatar

MinAtar/Seaquest-v1:
  # Not measured
  <<: *minatar

MinAtar/SpaceInvaders-v1:
  # Not measured
  <<: *minatar

# Atari

atari:
  # Not measured
  policy: CnnPolicy
  n_timesteps: 10_000_000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: 0.0001
  gamma: 0.99
  burst_rate: 0.0
  buffer_size: 100_000
  learning_starts: 20_000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  tau: 1.0
  target_update_interval: 8000
  exploration_fraction: 0.1
  exploration_final_eps: 0.01
  exploration_eval_eps: 0.05
