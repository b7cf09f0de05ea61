"""Saves and loads converted models, with the record that describes them."""
