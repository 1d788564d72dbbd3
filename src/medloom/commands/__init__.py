"""One file for each verb. It checks its arguments, calls the layers below, and returns a result."""
