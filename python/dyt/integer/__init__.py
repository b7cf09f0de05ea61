"""A model in 8-bit integers: its graph, the ranges of its tensors, and a simulation of it."""
