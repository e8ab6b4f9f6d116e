"""OpenVINO as a client."""
