"""Translates the routes of OpenAI's API: `embeddings`, `chat`, `transcriptions` and `models`.

Each module is the translator of one route. `cl100k` reads texts that a caller has sent as tokens.
"""
