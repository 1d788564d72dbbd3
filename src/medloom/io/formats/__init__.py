"""Readers and writers for scans and masks, with one module for each format."""
