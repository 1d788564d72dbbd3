"""A file a format. Its `write` fills a draft of the final path, and says how to load that."""
