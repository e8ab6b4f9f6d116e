"""Measures how often drift raises an alarm, and what it costs."""
