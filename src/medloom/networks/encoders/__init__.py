"""The encoder families, behind one interface."""
