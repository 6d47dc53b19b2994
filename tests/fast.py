"""`pytest --fast` skips each test at the moment it would start a process.

Every server and the browser is a process too, so no list or marker has to be kept.
"""

import os
import subprocess

import pytest

_STARTS = [(subprocess.Popen, "__init__"), (os, "fork"), (os, "forkpty")]


def _skip(*_, **__):
    pytest.skip("It starts a process")


class WithoutProcesses:
    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self):
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in _STARTS:
                patch.setattr(owner, name, _skip)
            return (yield)
