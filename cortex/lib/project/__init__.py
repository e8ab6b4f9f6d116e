"""The user's project folder, made ready before any of it is imported."""
