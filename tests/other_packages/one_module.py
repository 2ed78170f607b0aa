"""Imports one module of a package, without what the package's `__init__` files would bring."""

import importlib
import importlib.util
import sys


def import_alone(name):
    parts = name.split(".")
    for end in range(1, len(parts)):
        parent = ".".join(parts[:end])
        if parent not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    return importlib.import_module(name)
