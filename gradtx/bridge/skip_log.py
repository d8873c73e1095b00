"""Logging an optimizer's skipped steps."""

import logging
from collections.abc import Callable

from gradtx.reporting.report import Report

logger = logging.getLogger("gradtx")


class SkipLog:
    """Logs the first three skips, then ever fewer, and always the moment of getting stuck."""

    def __init__(self) -> None:
        self._seen: float | None = None
        self._skips, self._due, self._stuck = 0, 1, False

    def restart(self, skipped: float) -> None:
        self._seen = skipped

    def hear(self, skipped: float, stuck: bool, report: Callable[[], Report]) -> None:
        if skipped > (self._seen or 0):
            self._skips += 1
            if self._skips >= self._due or (stuck and not self._stuck):
                self._due = self._skips + 1 if self._skips < 3 else 2 * self._skips
                logger.warning("%s", report())
        self._seen, self._stuck = skipped, stuck
