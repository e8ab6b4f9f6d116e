"""Translates each protocol's requests into calls of the API, and the results into its replies.

Each module is, or has, a `cortex.core.http.Translator`. None imports another, or a web framework.
`/predict` is in `cortex.core.predict`, since jobs and examples use it too.
"""
