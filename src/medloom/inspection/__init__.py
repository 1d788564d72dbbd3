"""The summary and the page of `inspect`. Neither imports torch."""
