"""What a run must survive, tried at length on tiny recipes. `make soak` runs it, on Linux."""
