"""Each contest measures medloom and its rival by turns, and gives rows of the table."""
