learning_rate: {low: 1e-3, high: 5e-3, log: true}
gamma: [0.95, 0.98]
n_steps: [3, 5, 10]
tau: {low: 0.02, high: 0.2, log: true}
n_bins: [7, 15]
n_atoms: 32
learning_starts: [200, 500]
