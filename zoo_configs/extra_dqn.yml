# DQN. A setting that an entry leaves out has the constructor's default.
# Those are SB3's, which suit ten million Atari frames, so `default` sets those of the presets.

default:
  # Not measured
  policy: MlpPolicy
  n_timesteps: 200_000
  learning_rate: 0.002
  learning_rate_decay: 0.95
  buffer_size: 200_000
  learning_starts: 1000
  batch_size: 64
  n_steps: 10
  cut_returns: true
  train_freq: 32
  gradient_steps: null
  tau: 0.4
  target_update_interval: 32
  exploration_initial_eps: 0.5
  exploration_final_eps: 0.01
  exploration_fraction: 0.03
  advantage_learning: 0.7
  burst_rate: 0.005
  burst_when_stuck: true
  untried_bonus: 1.5
  min_anneal_steps: 20_000
  layer_norm: true
  normalize_observations: standard
  policy_kwargs: dict(net_arch=[128, 128])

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
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  exploration_eval_eps: 0.05
  buffer_size: 100_000
  learning_starts: 20_000
  target_update_interval: 8000
  exploration_final_eps: 0.01
