"""Layers that give PyTorch's results but avoid its slow or faulty paths."""
