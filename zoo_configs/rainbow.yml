# Rainbow. A setting that an entry leaves out has the constructor's default.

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
  # Measured: see docs/results.md
  # More bursts find the goal sooner, and shorter returns keep them out of the targets.
  <<: *default
  n_timesteps: 100_000
  gamma: 0.99
  n_steps: 3
  burst_rate: 0.2
  double_q: false
  normalize_observations: false

MountainCar-v0:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *default
  n_timesteps: 120_000

# Box2D

LunarLander-v3:
  # Measured: see docs/results.md
  <<: *default
  n_timesteps: 100_000
  learning_rate: lin_0.002
  gradient_steps: 32
  n_steps: 5
  tau: 1.0
  burst_rate: 0.03
  double_q: false
  prioritized_replay: false
  normalize_observations: false

# MinAtar, which has no time limit of its own

MinAtar/Breakout-v1: &minatar
  # Measured: see docs/results.md
  # Double Q would cost a third pass through the convolution.
  policy: CnnPolicy
  n_timesteps: 500_000
  n_envs: 8
  env_kwargs:
    max_episode_steps: 10_000
  learning_rate: lin_0.0015
  gamma: 0.99
  double_q: false
  burst_rate: 0.0
  buffer_size: 100_000
  learning_starts: 2000
  batch_size: 64
  n_steps: 8
  tau: 0.2
  target_update_interval: 32
  train_freq: 4
  gradient_steps: 4
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.01
  exploration_fraction: 0.03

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
  # Measured: see docs/results.md
  # Of the switches, only the Munchausen target helped here.
  <<: *minatar
  n_steps: 3
  tau: 0.1
  munchausen: true
  distribution: null
  prioritized_replay: false

# Atari

atari:
  # Measured on Pong, for an hour on a CPU. The convolutions are half as wide as the Nature network's.
  policy: CnnPolicy
  n_timesteps: 2_000_000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: 0.0003
  gamma: 0.99
  burst_rate: 0.0
  buffer_size: 200_000
  learning_starts: 5000
  batch_size: 32
  train_freq: 4
  gradient_steps: 1
  n_steps: 10
  tau: 1.0
  target_update_interval: 2000
  exploration_initial_eps: 1.0
  exploration_final_eps: 0.01
  exploration_fraction: 0.015
  noisy: true
  policy_kwargs: >-
    dict(features_extractor_kwargs=dict(channels=[16, 32, 32], features_dim=256), optimizer_kwargs=dict(eps=1.5e-4))
