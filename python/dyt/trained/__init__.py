"""Converting a trained model: `probe`, `calibrate`, `distill`, `fold`, and the whole pipeline."""
