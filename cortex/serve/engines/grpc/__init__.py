"""Serves gRPC beside either HTTP engine."""
