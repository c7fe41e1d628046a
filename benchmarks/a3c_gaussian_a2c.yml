# SB3's A2C with StateDependentStdPolicy, and the settings of A3C's entry for the same task. See docs/recipes.md.
Pendulum-v1:
  policy: sb3_extra.StateDependentStdPolicy
  n_envs: 16
  n_timesteps: 400_000
  normalize: true
  n_steps: 8
  gamma: 0.93
  gae_lambda: 0.9
  learning_rate: 0.003
  ent_coef: 0.01
  vf_coef: 100.0
  max_grad_norm: .inf
  normalize_advantage: true
  use_rms_prop: false
  policy_kwargs: dict(activation_fn="relu", optimizer_kwargs=dict(eps=0.3))
