"""Converting a trained model: `probe`, `calibrate` and `distill`."""
