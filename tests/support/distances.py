"""Errors relative to the parity vectors, for tensors on any device."""

import vectors


def error(vector, name, value):
    return vectors.error(vector, name, value.cpu())


def gradient_errors(vector, gradients):
    return vectors.gradient_errors(
        vector, {key: gradient.cpu() for key, gradient in gradients.items()}
    )
