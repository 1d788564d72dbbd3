"""Supervised 3D segmentation, on a HySparK encoder or a self-configuring U-Net."""
