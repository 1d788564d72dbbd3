"""The training methods. Each has a folder with its settings, network, loss and recipes."""
