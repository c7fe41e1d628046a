"""Measurements of one question each, which have a command of their own."""
