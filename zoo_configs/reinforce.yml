# REINFORCE. A setting that an entry leaves out has the constructor's default.
# There is no entry for Atari, whose long episodes would allow only a few thousand updates in a usual run.

default:
  # Measured: see docs/reinforce.md
  policy: MlpPolicy
  n_timesteps: 400_000

MinAtar/Breakout-v1:
  # Not measured
  policy: CnnPolicy
  n_timesteps: 5_000_000
  env_kwargs:
    max_episode_steps: 10_000
  n_episodes: 16
  learning_rate: 0.001
