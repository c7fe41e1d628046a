# SB3's DQN where rl-zoo has no tuned entry. It has MinAtar's network, and replays 8 samples for each step, as Rainbow does.

default:
  policy: CnnPolicy
  n_timesteps: 500_000
  learning_rate: 0.0005
  buffer_size: 100_000
  learning_starts: 5000
  batch_size: 32
  n_envs: 8
  train_freq: 1
  gradient_steps: 2
  target_update_interval: 1000
  exploration_fraction: 0.2
  exploration_final_eps: 0.01
  policy_kwargs: dict(features_extractor_class=__import__("sb3_extra").FittedCNN, net_arch=[], optimizer_kwargs=dict(fused=True))
