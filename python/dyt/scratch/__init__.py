"""Training from scratch: `plan`, `convert`, `control`, weight decay, `check` and `Monitor`."""
