"""Reads a model and changes nothing: its traced graph, norms, roles, readers and padding."""
