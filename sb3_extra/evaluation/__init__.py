"""Score a policy, watch a run by those scores, and report on it."""
