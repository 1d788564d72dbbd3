"""Semantic segmentation with a fixed set of labels."""
