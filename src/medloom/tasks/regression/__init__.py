"""Regression: one number for each case."""
