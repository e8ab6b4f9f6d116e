"""User code, loaded and adapted once."""
