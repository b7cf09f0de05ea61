"""Saves Python's layers, each with an input and its exact output, for module_cases to load."""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
from layer_oracle import exact, random_layer

torch.manual_seed(0)
layers = {
    "plain": random_layer(5),
    "no_bias": random_layer((3, 5), bias=False, squash="isru"),
    "image": random_layer(3, channels_first=True, squash="erf"),
    "shifted": random_layer(5, init_shift=0),
    "gain": random_layer(5, elementwise_affine=False),
}
layers["gain"].start_at(0.25, 3.0)
x = torch.randn(2, 3, 5)
saved = {
    name: {"state": dict(layer.state_dict()), "x": x, "y": exact(layer, x) * layer.init_weight}
    for name, layer in layers.items()
}
torch.save(saved, sys.argv[1])
