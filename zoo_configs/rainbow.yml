# Rainbow. A setting that an entry leaves out has the constructor's default,
# which depends on the observations: see docs/dqn.md.

default:
  # Measured as the constructor's defaults: see docs/results.md
  policy: MlpPolicy
  n_timesteps: 200_000

# MinAtar has no time limit of its own.

MinAtar/Breakout-v1: &minatar
  # Measured as the constructor's defaults: see docs/results.md
  policy: CnnPolicy
  n_timesteps: 500_000
  env_kwargs:
    max_episode_steps: 10_000

MinAtar/Asterix-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *minatar

MinAtar/Freeway-v1:
  # Not measured
  <<: *minatar

MinAtar/Seaquest-v1:
  # Not measured
  <<: *minatar

MinAtar/SpaceInvaders-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *minatar

atari:
  # Measured on Pong, for an hour on a CPU. The convolutions are half as wide as the Nature network's.
  policy: CnnPolicy
  n_timesteps: 2_000_000
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  learning_rate: 0.0003
  train_freq: 4
  gradient_steps: 1
  exploration_fraction: 0.015
  noisy: true
  policy_kwargs: >-
    dict(features_extractor_kwargs=dict(channels=[16, 32, 32], features_dim=256), optimizer_kwargs=dict(eps=1.5e-4))
