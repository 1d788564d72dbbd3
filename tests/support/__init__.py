"""Independent answers and small data sets for the tests."""
