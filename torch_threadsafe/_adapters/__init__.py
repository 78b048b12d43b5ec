"""The patches for libraries on top of torch: one module for each, and nothing else refers to it.

An adapter names its library's modules, and so costs nothing until the program imports them.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
