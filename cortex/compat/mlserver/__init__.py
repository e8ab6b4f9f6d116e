"""Serves the `MLModel` classes of an MLServer folder, on the real `mlserver` package.

`messages`, `model` and `repository` import that package, which is an optional extra.
"""
