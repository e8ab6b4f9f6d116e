"""A Seldon class as a target, and the variables and files that Seldon read."""

from cortex.lib.spec.seldon.settings import SeldonSettings
from cortex.lib.spec.seldon.settling import settle
from cortex.lib.spec.seldon.target import find

__all__ = ["SeldonSettings", "find", "settle"]
