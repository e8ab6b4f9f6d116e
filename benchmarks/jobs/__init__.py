"""Batch jobs: their rate, their memory, and what killing them costs."""
