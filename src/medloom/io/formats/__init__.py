"""One file for each format of scans and masks."""
