"""The algorithms. They are named here, and not imported, because they import this package."""

#: rl-zoo's name for each class that ``sb3_extra`` exports.
ALGORITHMS = {
    "sdac": "SDAC",
    "extra_dqn": "DQN",
    "double_dqn": "DoubleDQN",
    "dueling_dqn": "DuelingDQN",
    "dueling_double_dqn": "DuelingDoubleDQN",
    "rainbow": "Rainbow",
    "a3c": "A3C",
    "reinforce": "REINFORCE",
}
