"""Checks of arguments, typed settings, and helpers for nested tensors."""
