learning_rate: {low: 5e-4, high: 2e-3, log: true}
actor_learning_rate: {low: 2e-4, high: 1.5e-3, log: true}
gamma: [0.98, 0.99]
n_steps: [3, 5, 10]
tau: {low: 0.005, high: 0.04, log: true}
policy_delay: [2, 4]
entropy_floor: [[0.5, 0], [1, 0.2], [0.7, 0.4]]
n_bins: [7, 15, 31]
layer_norm: [true, false]
