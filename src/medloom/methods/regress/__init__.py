"""Regression of a number from an image or a volume."""
