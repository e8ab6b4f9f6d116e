"""Helps to write a project: `cortex init`, and the JSON Schema of cortex.yaml."""
