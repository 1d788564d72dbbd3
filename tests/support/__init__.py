"""Reference implementations and small data sets for the tests."""
