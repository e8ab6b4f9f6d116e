"""The work behind `cortex init`, `bench`, `push`, `image` and `manifests`."""
