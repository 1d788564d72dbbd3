"""A soak test of the failures that a run must survive. `make soak` runs it, on Linux."""
