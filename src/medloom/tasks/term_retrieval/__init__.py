"""Text encoders for anatomical terms, scored by retrieval."""
