"""`dyt.distill`: trains a converted model to do what its original does."""
