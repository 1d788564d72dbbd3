"""One reader for each way of laying data out; each gives the same table of cases."""
