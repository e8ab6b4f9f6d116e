"""Translates each protocol's requests into calls of the API, and the results into its replies.

A module here is a `cortex.core.http.Translator`. No protocol imports another, or a web framework.
`/predict` is in `cortex.core.predict`, since jobs and examples use it too.
"""
