"""From a folder or a table to the samples that a network sees."""
