"""`pytest --fast` skips each test at the moment it would start a process.

Every server and the browser is a process too, so no list or marker has to be kept.
"""

import sys

import pytest

_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty"}


class WithoutProcesses:
    def __init__(self):
        self._in_test = False
        sys.addaudithook(self._audit)

    def _audit(self, event, _):
        if event in _STARTS and self._in_test:
            pytest.skip("It starts a process")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        self._in_test = True
        try:
            return (yield)
        finally:
            self._in_test = False
