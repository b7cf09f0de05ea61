"""Saves and loads converted models, with the record that describes them.

Importing it wraps the libraries' saving functions; see patching.py.
"""

from dyt.hub import auto_classes  # noqa: F401 (it imports each library's file)
