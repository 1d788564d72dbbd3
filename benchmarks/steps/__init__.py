"""One training step of each published recipe, against its plain version."""
