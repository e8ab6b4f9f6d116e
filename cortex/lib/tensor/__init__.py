"""Signatures, and the conversions between what callers send and what models take."""
