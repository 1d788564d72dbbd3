"""One reader for each data set layout. All of them return the same kind of cases."""
