import gc
import subprocess
import sys
from contextlib import suppress

from celery import Celery

from anchorbeat import InvalidSchedule, every
from anchorbeat.declare import declaration_problems, declared_entries

COMPARISON = """
import logging, sys
import celery.app.builtins, celery.apps.beat, celery.apps.worker
from celery import _state

def snapshot():
    found = {"finalizers": len(_state._on_app_finalizers)}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("celery.") else ():
            if type(value) is logging.Logger:
                found[name, key] = len(value.filters), len(value.handlers)
            elif type(value) in (type, type(snapshot)):
                found[name, key] = id(value)
                found |= {(name, key, k): id(v) for k, v in vars(value).items() if callable(v)}
    return found

before = snapshot()
from anchorbeat import *
after = snapshot()
print([key for key in before if before[key] != after[key]])
"""


def test_importing_replaces_nothing_in_celery():
    result = subprocess.run([sys.executable, "-c", COMPARISON], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr


def test_the_tasks_of_a_discarded_app_are_not_inherited(new_app):
    owner = Celery(set_as_current=False, fixups=[])
    owner.finalize()
    for number in range(20):  # Celery copies tasks in no order.

        @owner.task(name=f"t{number}")
        @every(60)
        def job(): ...

    del owner, job
    for _ in range(2):
        gc.collect()
        assert declared_entries(new_app()) == {}


def test_a_refusal_that_a_handler_deals_with_does_not_stop_start_up(app):
    @app.on_after_finalize.connect
    def declare(sender, **_):
        with suppress(InvalidSchedule):
            every("never")

    assert declaration_problems(app) == []
