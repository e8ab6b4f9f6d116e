"""Runs classes that were written for Seldon Core, and answers Seldon's callers.

- `settings` recognises a class, and reads Seldon's variables into the spec.
- `predictor`, `operations` and `hooks` run a class, which may import `seldon_core`.
- `rest`, `grpc` and `flatbuffers` translate one transport each, for any predictor. They share
  `messages` and `protocol`, and `routes` lists the REST paths.

In names, "old" means the rules of seldon-core 0.2, as in SELDON_GENERATION. The default is 1.x.
"""
