"""Shortcuts that save time. They know no loss, and never change what is trained."""
