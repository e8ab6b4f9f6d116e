"""Serves gRPC, beside either engine."""
