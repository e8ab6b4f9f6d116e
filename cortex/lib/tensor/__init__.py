"""Signatures, and the conversions between payloads, arrays, results and their wire formats."""
