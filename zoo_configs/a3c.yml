# A3C. A setting that an entry leaves out has the constructor's default.
# Each of the n_envs environments gets a worker process, unless n_workers divides them among fewer.

default: &default
  # Measured: see docs/a3c.md
  policy: MlpPolicy
  n_envs: 2
  n_timesteps: 300_000

# Classic control

MountainCar-v0:
  # Not measured
  <<: *default
  n_timesteps: 1_000_000

MountainCarContinuous-v0:
  # Not measured
  <<: *default
  learning_rate: 0.0007
  ent_coef: 0.0
  use_sde: true
  sde_sample_freq: 16

# Box2D

BipedalWalker-v3: &walker
  # Not measured
  policy: MlpPolicy
  n_envs: 16
  n_workers: 4
  n_timesteps: 5_000_000
  learning_rate: lin_0.0007
  ent_coef: 0.0
  max_grad_norm: 0.5
  policy_kwargs: dict(log_std_init=-1)

# MuJoCo

HalfCheetah-v5:
  # Not measured
  <<: *walker

Hopper-v5:
  # Not measured
  <<: *walker

Walker2d-v5:
  # Not measured
  <<: *walker

Ant-v5:
  # Not measured
  <<: *walker

# Images

MinAtar/Breakout-v1:
  # Not measured
  policy: CnnPolicy
  n_envs: 16
  n_workers: 4
  n_timesteps: 5_000_000
  env_kwargs:
    max_episode_steps: 10_000
  n_steps: 16
  learning_rate: lin_0.001
  max_grad_norm: 0.5

atari:
  # Not measured
  policy: CnnPolicy
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  n_envs: 16
  n_workers: 8
  n_timesteps: 10_000_000
  n_steps: 10
  learning_rate: lin_0.0002
  max_grad_norm: 0.5
