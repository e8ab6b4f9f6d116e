"""Hosts the `MLModel` classes of an MLServer folder. Only `adapter` does without the extra."""
