"""The frozen target: loading it, and tapping its hidden states."""
