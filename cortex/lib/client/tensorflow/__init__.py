"""TensorFlow models as a client: in TF Serving over gRPC, or in this process."""
