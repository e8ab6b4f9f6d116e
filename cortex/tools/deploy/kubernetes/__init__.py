"""`cortex manifests`: a project's APIs as Kubernetes objects."""
