"""Copies of a model that share its weights, and a pool of them."""
