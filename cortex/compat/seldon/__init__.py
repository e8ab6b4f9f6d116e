"""Runs classes that were written for Seldon Core, and answers Seldon's callers.

`target` and `settings` read the configuration. `predictor`, `operations` and `hooks` run a class.
`rest`, `grpc` and `flatbuffers` translate requests for any predictor, by way of `protocol`.
"""
