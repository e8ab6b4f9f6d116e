"""Waits for something, but not for ever, so that a stall fails the run."""

import sys
import time

TIMEOUT_SECONDS = 30


def until(condition, what, pause=0.02):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"MISSED: waited {TIMEOUT_SECONDS} s for {what}")
        time.sleep(pause)
    return value
