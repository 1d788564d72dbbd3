"""Compares one training step of each published recipe with its plain version."""
