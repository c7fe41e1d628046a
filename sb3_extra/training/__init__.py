"""The parts of the off-policy loop: its settings, the collector, the replay and the learner."""
