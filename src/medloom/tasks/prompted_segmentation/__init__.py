"""Text-prompted segmentation."""
