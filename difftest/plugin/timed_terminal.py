"""Fits pytest's terminal reporter to cases that cannot be counted beforehand."""

from typing import Any

import pytest


class TimedTerminal:
    _terminal: Any = None

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        if self._terminal:
            self._terminal._show_progress_info = False  # It would be a percentage of the placeholder items.

    def pytest_runtest_logfinish(self) -> None:
        """The reporter keeps every report to the end, though of most it prints only the number."""
        terminal = self._terminal
        if not terminal or terminal.config.option.durations is not None:
            return
        getattr(terminal, "_progress_nodeids_reported", set()).clear()
        if not terminal.hasopt("P"):
            terminal.stats.pop("", None)  # Set-ups and teardowns that passed.
        for outcome, letters in (("passed", "pP"), ("skipped", "s")):
            if (reports := terminal.stats.get(outcome)) and not any(map(terminal.hasopt, letters)):
                # Workers' reports interleave, so several may have arrived.
                last = len(reports) - 1
                while reports[last] is not reports[0]:
                    reports[last] = reports[0]
                    last -= 1
