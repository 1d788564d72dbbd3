"""Preprocessing, which turns a loaded scan into a network's input."""
