"""Layers, extractors, scalers and the policies' bases."""
