"""Saves and loads converted models, with the record that describes them.

The first DyT layer of a process wraps the libraries' saving functions; see patching.py.
"""

from dyt.hub import auto_classes  # noqa: F401 (it imports each library's file)
