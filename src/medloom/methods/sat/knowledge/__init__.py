"""SAT's knowledge pre-training: a text encoder learns anatomy from definitions and from masks."""
