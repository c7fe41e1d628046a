"""Logged episodes: read them, check them, and put them into the form that a replay buffer stores."""
