"""The maths of returns and their distributions."""
