"""Runs requests: the API, its predictor, and the executor that queues and batches for it."""
