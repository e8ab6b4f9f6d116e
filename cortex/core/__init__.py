"""Loads one API and runs its requests, whichever protocol or command they come from."""
