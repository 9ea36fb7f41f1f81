"""Kilo 7.7, which has OpenCode's tables."""

import time

from tests.support.simulators import opencode


class Simulator(opencode.Simulator):
    program = "kilo"
    migration = "20260907102000_kilocode_model_usage_index"

    def history(self, session_id):
        """A prompt whose id is above that of the next one counts as queued, and is hidden with its steps."""
        moment = int((time.time() + max(self.clock_offset, 0)) * 1000) + 1  # adapters run on the true clock
        limit = f"msg_{(moment * 0x1000 + self._count + 1) % (1 << 48):012x}"
        return [each for each in super().history(session_id) if each.get("parentID", each["id"]) < limit]
