"""Labels from text prompts, and image-report retrieval."""
