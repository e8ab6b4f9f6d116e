"""Speed and memory, as ratios to peers measured in the same run."""

import os

# Before the libraries that read them are imported. The servers inherit them.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
