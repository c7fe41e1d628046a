"""Say which of several algorithms is better, over seeds and tasks, and draw their curves."""
