"""Labels for whole images or volumes."""
