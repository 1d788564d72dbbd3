"""Inference: the one path from a case to a prediction, for every model and every command."""
