"""One module for each format. Its `write` fills a temporary folder, and returns how to load it."""
