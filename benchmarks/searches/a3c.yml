learning_rate: {low: 1e-3, high: 8e-3, log: true}
gamma: [0.99, 0.995]
n_steps: [8, 16, 32]
gae_lambda: [0.9, 0.95, 1.0]
ent_coef: [0.0, 0.01]
normalize: [true, false]
