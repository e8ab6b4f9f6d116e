"""Runs the predictor in a child process, so that a crash or a hang costs no lease on a queue."""
