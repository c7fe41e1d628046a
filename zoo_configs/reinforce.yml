# REINFORCE. A setting that an entry leaves out has the constructor's default.
# There is no entry for Atari, whose long episodes would allow only a few thousand updates in a usual run.

default: &default
  # Not measured
  policy: MlpPolicy
  n_timesteps: 200_000

# Classic control

CartPole-v1:
  # Measured as the constructor's defaults: see docs/reinforce.md
  <<: *default
  n_timesteps: 100_000

Acrobot-v1:
  # Not measured
  <<: *default
  normalize: true

Pendulum-v1:
  # Not measured
  <<: *default
  n_envs: 4
  n_episodes: 4
  n_timesteps: 2_000_000
  normalize: true
  gamma: 0.95

# Box2D

LunarLander-v3: &long
  # Not measured
  <<: *default
  n_timesteps: 2_000_000
  n_episodes: 4
  normalize: true
  learning_rate: lin_0.003

LunarLanderContinuous-v3:
  # Not measured
  <<: *long

# MuJoCo

InvertedPendulum-v5:
  # Not measured
  <<: *default
  normalize: true

Hopper-v5:
  # Not measured
  <<: *long
  n_episodes: 8

# Images

MinAtar/Breakout-v1:
  # Not measured
  policy: CnnPolicy
  n_timesteps: 5_000_000
  env_kwargs:
    max_episode_steps: 10_000
  n_episodes: 16
  learning_rate: 0.001
  ent_coef: 0.01
