"""Environments and their spaces: looking inside them, guarding them and converting them."""
