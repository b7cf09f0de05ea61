"""Changes to a model: replaced norms, embedding scales, biases, a carried scale, and `adopt`."""
