"""Seldon Core over REST, gRPC and FlatBuffers."""


# Runs a Seldon class of either generation.


# Seldon.
