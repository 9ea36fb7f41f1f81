"""Waiting for autosync's worker."""

import time


def until(condition):
    """Wait for a condition. The limit only keeps a failure from hanging the suite."""
    limit, interval = time.monotonic() + 180, 0.05
    while not condition():
        assert time.monotonic() < limit, "it never happened"
        time.sleep(interval)
        interval = min(2 * interval, 1)  # a condition that runs commands competes with the worker for CPU and locks


def stop(machine):
    """Turn autosync off, which ends its worker."""
    machine.tool("autosync", "off")
    machine.wait_for_background()
