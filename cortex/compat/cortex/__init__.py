"""Runs projects that were written for Cortex 0.9 to 0.33 as their release did."""
