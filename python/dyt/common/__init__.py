"""Helpers that every other folder may use. They know nothing of DyT."""
