"""Train, play and plot runs in rl-zoo's folder layout."""
