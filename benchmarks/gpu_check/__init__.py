"""Checks medloom on a GPU, in parts of under ten minutes. docs/gpu-check.md describes them."""
