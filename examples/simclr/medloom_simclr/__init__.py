"""SimCLR, as a method for medloom."""
