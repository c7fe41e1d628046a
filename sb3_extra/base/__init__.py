"""What every algorithm does: learn, save, load and set_env, and the off-policy and on-policy loops."""
