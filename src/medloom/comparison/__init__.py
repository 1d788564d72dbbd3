"""Did pre-training help? The candidates, trials and statistics of `compare`."""
