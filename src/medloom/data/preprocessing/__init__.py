"""From a loaded scan to a network's input."""
