"""Turns an exported graph into one for integer hardware, and has a quantiser round it."""
