"""What every layer needs: settings, the user error, messages, seeds and ranks."""
