"""Supervised 2D and 3D segmentation, with a HySparK encoder or a self-configuring U-Net."""
