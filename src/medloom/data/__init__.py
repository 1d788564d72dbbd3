"""Data loading, from a folder or a table to the samples that a network is trained on."""
