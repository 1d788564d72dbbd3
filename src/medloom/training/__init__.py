"""Turns a recipe and data into a run folder: settings, cases, resuming, training and reports."""
