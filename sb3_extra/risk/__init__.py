"""What SDAC and the DQN family do about risk: the distribution of the return, and a limit on the cost."""
