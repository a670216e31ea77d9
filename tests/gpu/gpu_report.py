"""A plugin for `make gpu-check`: a run in which all was skipped has checked nothing."""

import pytest


def pytest_sessionfinish(session):
    report = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.exitstatus == pytest.ExitCode.OK and not report.stats.get("passed"):
        report.write_line("\nNothing ran on a GPU. The reasons follow.")
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
