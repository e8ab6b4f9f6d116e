"""Holds the parts that know nothing of an API: runtimes, storage, tensors, metrics, errors."""
