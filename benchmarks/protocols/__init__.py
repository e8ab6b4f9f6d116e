"""Open Inference against MLServer, and a binary tensor against a plain echo."""
