"""Reads the user's files of text, tables, pictures and audio as examples."""
