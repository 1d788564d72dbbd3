"""Zero-shot classification and image-report retrieval."""
