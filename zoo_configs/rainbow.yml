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
  # Measured as the constructor's defaults: see docs/results.md
  <<: *minatar

MinAtar/Seaquest-v1:
  # Measured as the constructor's defaults: see docs/results.md
  <<: *minatar

MinAtar/SpaceInvaders-v1:
  # Not measured
  <<: *minatar

atari:
  # Measured as the constructor's defaults: see docs/results.md
  policy: CnnPolicy
  n_timesteps: 2_000_000
