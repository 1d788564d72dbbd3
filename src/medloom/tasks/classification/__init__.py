"""Classification of whole images or volumes."""
