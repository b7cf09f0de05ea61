"""Training from scratch: `plan`, `convert`, weight decay, `check` and `Monitor`."""
