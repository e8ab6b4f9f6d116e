"""Serves the `MLModel` classes of an MLServer folder, on the real `mlserver` package.

- `settings` recognises a folder, and reads MLServer's settings into the spec.
- `predictor` is the worker's entry point. It builds a `repository` of the folder's models.
- `model` runs one of them, `messages` converts its requests and replies, and `modules` keeps its
  Python modules apart from those of other models.

`repository`, `model` and `messages` import `mlserver`, which is an optional extra.
"""
