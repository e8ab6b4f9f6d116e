"""Worker processes, and the supervisor that keeps them serving. It runs no user code."""
