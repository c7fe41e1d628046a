# DQN. A setting that an entry leaves out has the constructor's default.
# Those are SB3's, which suit ten million Atari frames. Rainbow and the other presets learn small tasks sooner.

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
  learning_rate: 0.0005
  buffer_size: 100_000
  learning_starts: 5000
  target_update_interval: 1000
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

atari:
  # Not measured
  policy: CnnPolicy
  n_timesteps: 10_000_000
  exploration_eval_eps: 0.05
  buffer_size: 100_000
  learning_starts: 20_000
  target_update_interval: 8000
  exploration_final_eps: 0.01
