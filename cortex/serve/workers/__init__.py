"""The worker processes that answer requests, and the supervisor that keeps them running."""
