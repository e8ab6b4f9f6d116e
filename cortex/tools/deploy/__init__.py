"""From a project folder to running replicas: `cortex push`, `image` and `manifests`."""

IMAGE_NAME = r"\A[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,511}\Z"
