"""Imports, and the libraries on top of torch."""

from . import imports, transformers_imports, transformers_loading
