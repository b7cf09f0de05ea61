"""What a model is for: its inputs, its examples, and how close a conversion of it is."""
