"""Open Inference (V2), over REST and gRPC."""
