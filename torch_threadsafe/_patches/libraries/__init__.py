"""Imports, and the libraries on top of torch."""

from . import hand_swaps, imports, transformers_imports, transformers_loading, transformers_sharing
