"""Encoders, whose output is features."""
