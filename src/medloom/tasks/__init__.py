"""What a finished model does, and how that is scored."""
