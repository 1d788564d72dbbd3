"""The one path from a case to a prediction, whatever the model and whoever asks."""
