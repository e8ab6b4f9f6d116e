"""Requests with their replies, as JSON lines: examples, captures and replays."""
