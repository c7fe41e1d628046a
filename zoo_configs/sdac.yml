# SDAC. A setting that an entry leaves out has the constructor's default.

default: &default
  # Not measured
  policy: MlpPolicy
  n_timesteps: 100_000

# Classic control

Pendulum-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *default
  n_timesteps: 10_000

MountainCarContinuous-v0:
  # Measured: see docs/results.md
  # Only a long push finds the flag, and bursts give one.
  <<: *default
  n_timesteps: 50_000
  learning_starts: 2000
  burst_rate: 0.2
  n_bins: 7

CartPole-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *default
  n_timesteps: 30_000

Acrobot-v1:
  # Not measured
  <<: *default

MountainCar-v0:
  # Not measured
  <<: *default
  n_timesteps: 120_000

# Box2D

LunarLander-v3:
  # Not measured
  <<: *default

LunarLanderContinuous-v3:
  # Measured: see docs/results.md
  # With a lower floor, it often lands but never comes to rest.
  <<: *default
  n_timesteps: 150_000
  learning_rate: lin_0.0016
  actor_learning_rate: 0.0005
  gamma: 0.995
  n_steps: 10
  n_bins: 15
  policy_delay: 4
  entropy_floor: [1.0, 0.6]

BipedalWalker-v3: &walker
  # Measured: see docs/results.md
  <<: *default
  n_timesteps: 200_000
  learning_rate: lin_0.0015
  actor_learning_rate: 0.0006
  learning_starts: 2000
  batch_size: 128
  gamma: 0.98
  n_steps: 3
  n_bins: 7
  entropy_floor: [0.7, 0.4]

BipedalWalkerHardcore-v3:
  # Measured: see docs/results.md
  # A fall costs 100, which teaches the walker to stand still. The bonus gives most of that back in training.
  <<: *walker
  n_timesteps: 2_500_000
  learning_rate: lin_0.0007
  actor_learning_rate: null
  buffer_size: 1_000_000
  learning_starts: 10_000
  batch_size: 256
  gradient_steps: 2
  gamma: 0.99
  terminal_bonus: 90
  policy_kwargs: dict(net_arch=[256, 256])

# MuJoCo

InvertedPendulum-v5:
  # Not measured
  <<: *default
  n_timesteps: 30_000

HalfCheetah-v5:
  # Measured for 20 minutes: see docs/results.md
  <<: *default
  n_timesteps: 1_000_000
  actor_learning_rate: 0.0005
  buffer_size: 1_000_000
  learning_starts: 10_000
  batch_size: 128
  gradient_steps: 2
  gamma: 0.98
  n_steps: 1
  n_bins: 9
  entropy_floor: [0.8, 0.4]
  layer_norm: true
  policy_kwargs: dict(net_arch=[256, 256])

Hopper-v5: &mujoco
  # Not measured
  <<: *default
  n_timesteps: 1_000_000
  learning_rate: 0.0003
  batch_size: 256
  buffer_size: 1_000_000
  learning_starts: 10_000
  tau: 0.005
  layer_norm: true
  policy_kwargs: dict(net_arch=[256, 256, 256])

Walker2d-v5:
  # Not measured
  <<: *mujoco

Ant-v5:
  # Not measured
  <<: *mujoco

Humanoid-v5:
  # Not measured
  <<: *mujoco
  n_timesteps: 2_000_000

# Goals with sparse rewards, from gymnasium-robotics

FetchReach-v4:
  # Measured: see docs/results.md
  policy: MultiInputPolicy
  n_timesteps: 20_000
  replay_buffer_class: HerReplayBuffer
  gamma: 0.95
  n_bins: 11
