"""Masks from text prompts."""
