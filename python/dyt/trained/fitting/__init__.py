"""`dyt.calibrate`, and the PyTorch front end of the core's converter, which does the fitting."""
