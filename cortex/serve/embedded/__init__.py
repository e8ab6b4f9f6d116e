"""An API inside someone else's process: `cortex.load` and `cortex.create_app`."""
