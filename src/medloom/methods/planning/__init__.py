"""Plans a patch-based network from the data and the budget."""
