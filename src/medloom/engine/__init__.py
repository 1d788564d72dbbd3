"""The training loop that all methods share. It contains no method-specific code."""
