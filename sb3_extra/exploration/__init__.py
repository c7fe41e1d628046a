"""Ways to try other actions than the best one."""
