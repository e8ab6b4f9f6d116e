"""The process that runs user code for a worker, so that its end takes no lease with it."""
