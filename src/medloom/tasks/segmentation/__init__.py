"""Masks for a fixed set of labels."""
