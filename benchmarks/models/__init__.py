"""What it costs to change models while serving, and whether the promises hold meanwhile."""
