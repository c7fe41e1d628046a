# DuelingDQN. A setting that an entry leaves out has the constructor's default,
# which depends on the observations: see docs/dqn.md.

default:
  # Not measured
  policy: MlpPolicy
  n_timesteps: 200_000

# MinAtar has no time limit of its own.

MinAtar/Breakout-v1: &minatar
  # Not measured
  policy: CnnPolicy
  n_timesteps: 1_000_000
  env_kwargs:
    max_episode_steps: 10_000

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

atari:
  # Not measured
  policy: CnnPolicy
  n_timesteps: 2_000_000
