"""The web page at `/console`, which shows an API and lets its user try it."""
