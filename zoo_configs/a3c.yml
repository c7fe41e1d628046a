# A3C. A setting that an entry leaves out has the constructor's default.
# Each of the n_envs environments gets a worker process, unless n_workers divides them among fewer.

default: &default
  # Not measured
  policy: MlpPolicy
  n_envs: 2
  n_timesteps: 300_000

# Classic control

CartPole-v1:
  # Measured as the constructor's defaults: see docs/a3c.md
  <<: *default
  n_timesteps: 100_000

Acrobot-v1:
  # Measured as the constructor's defaults: see docs/a3c.md
  <<: *default
  n_timesteps: 100_000

Pendulum-v1:
  # Measured: see docs/a3c.md
  # Adam's large eps slows the actor, and vf_coef lifts the critic's gradient above it. A quicker actor saturates its tanh.
  policy: StateDependentStdPolicy
  n_envs: 16
  n_workers: 2
  n_timesteps: 400_000
  normalize: true
  n_steps: 16
  gamma: 0.93
  learning_rate: 0.003
  ent_coef: 0.01
  vf_coef: 100.0
  policy_kwargs: dict(activation_fn="relu", optimizer_kwargs=dict(eps=0.3))

MountainCar-v0:
  # Not measured
  <<: *default
  n_timesteps: 1_000_000
  normalize: true

MountainCarContinuous-v0:
  # Not measured
  <<: *default
  normalize: true
  learning_rate: 0.0007
  use_sde: true
  sde_sample_freq: 16

# Box2D

LunarLander-v3: &lander
  # Measured: see docs/results.md
  policy: MlpPolicy
  n_envs: 8
  n_workers: 2
  n_timesteps: 400_000
  normalize: true
  n_steps: 32
  gamma: 0.995
  gae_lambda: 1.0
  learning_rate: lin_0.005
  ent_coef: 0.01

LunarLanderContinuous-v3:
  # Not measured
  <<: *lander
  ent_coef: 0.0

BipedalWalker-v3: &walker
  # Not measured
  policy: MlpPolicy
  n_envs: 16
  n_workers: 4
  n_timesteps: 5_000_000
  normalize: true
  n_steps: 32
  learning_rate: lin_0.0007
  max_grad_norm: 0.5
  policy_kwargs: dict(log_std_init=-1)

# MuJoCo

InvertedPendulum-v5:
  # Not measured
  <<: *default
  normalize: true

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
  gae_lambda: 0.95
  learning_rate: lin_0.001
  normalize_advantage: false
  ent_coef: 0.01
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
  gae_lambda: 0.95
  normalize_advantage: false
  ent_coef: 0.01
  max_grad_norm: 0.5
