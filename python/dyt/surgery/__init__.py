"""Edits a model: replaces modules, and adds embedding scales and biases."""
