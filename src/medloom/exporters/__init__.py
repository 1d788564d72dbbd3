"""One file for each format. Its `write` fills a draft of the final path, and says how to load it."""
