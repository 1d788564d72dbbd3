"""A folder a method: its settings, network, loss and recipes."""
