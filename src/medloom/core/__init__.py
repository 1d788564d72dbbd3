"""Basics that every layer uses: settings, errors, console output, seeds and process ranks."""
