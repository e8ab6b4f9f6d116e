"""TF Serving over REST and gRPC, with what OVMS and KServe V1 add."""
