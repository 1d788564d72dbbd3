"""Encoders, whose outputs are embeddings."""
