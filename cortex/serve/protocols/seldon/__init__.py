"""Seldon Core over REST, gRPC and FlatBuffers."""
