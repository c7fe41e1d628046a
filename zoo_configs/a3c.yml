# A3C. A setting that an entry leaves out has the constructor's default.
# Each of the n_envs environments gets a worker process, unless n_workers divides them among fewer.

default:
  # Measured: see docs/a3c.md
  policy: MlpPolicy
  n_envs: 2
  n_timesteps: 300_000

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
