"""Takes a project to running replicas: `cortex push`, `cortex image` and `cortex manifests`."""
