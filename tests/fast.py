"""`pytest --fast` skips each test at the moment it would start a process.

Every server and the browser is a process too, so no list or marker has to be kept.
It also thins out the long sweeps, which pass their cases through `sampled`.
"""

import os
import subprocess

import pytest
from _pytest.runner import runtestprotocol

_STARTS = [(subprocess.Popen, "__init__"), (os, "fork"), (os, "forkpty")]

# This is set from the command line, before any test module is imported.
is_on = False


def sampled(cases):
    """Return all the cases of a sweep, or under `--fast` the first and then every fifth."""
    return list(cases)[:: 5 if is_on else 1]


def _skip(*_, **__):
    pytest.skip("It starts a process")


class WithoutProcesses:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in _STARTS:
                patch.setattr(owner, name, _skip)
            return (yield)


class OnlyOutcomes:
    """Have an xdist worker report how each test ended, and not each step that went well.

    It would send six messages for each test, and for a quick test they cost as much as the test.
    """

    def pytest_runtest_protocol(self, item, nextitem):
        for report in runtestprotocol(item, log=False, nextitem=nextitem):
            if report.passed:
                report.keywords, report.sections = {}, []
            if report.when == "call" or not report.passed:
                item.ihook.pytest_runtest_logreport(report=report)
        return True
