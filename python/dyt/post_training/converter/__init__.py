"""The PyTorch front end of the core's converter: it runs the model, and applies the results."""
