"""Tasks: what a trained model predicts, and how its predictions are evaluated."""
