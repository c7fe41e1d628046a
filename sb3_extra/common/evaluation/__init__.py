"""Score a policy, and let ``learn()`` run by those scores."""
