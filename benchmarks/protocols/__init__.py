"""Open Inference against MLServer, and a binary tensor against a bare echo."""
