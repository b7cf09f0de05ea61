"""Moves a DyT's weight and bias into the linear layers that read it: `plan_fold` and `fold`."""
