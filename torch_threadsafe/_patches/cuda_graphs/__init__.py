"""CUDA graphs, and mode="reduce-overhead", which is built on them."""

from . import capture, steps, streams, trees
