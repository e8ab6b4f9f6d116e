"""Tabular models, served by Cortex Serve and by MLServer's own runtimes."""
