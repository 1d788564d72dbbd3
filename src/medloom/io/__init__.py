"""Reads and writes files: images with their geometry, tables, models and predictions."""
