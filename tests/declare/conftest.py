from weakref import WeakSet

import celery.app.builtins  # noqa: F401
import pytest
from celery import Celery, _state

from anchorbeat.declare import decorating

_BUILT_IN = "celery.app.builtins"


@pytest.fixture
def new_app(monkeypatch):
    """Makes apps that see no task or app of any other test, although Celery shares them."""
    finalizers = {each for each in _state._on_app_finalizers if each.__module__ == _BUILT_IN}
    monkeypatch.setattr(_state, "_on_app_finalizers", finalizers)
    monkeypatch.setattr(_state, "_apps", WeakSet())
    monkeypatch.setattr(_state._tls, "current_app", _state._tls.current_app)
    monkeypatch.setattr(decorating, "_awaiting_task", WeakSet())
    monkeypatch.setattr(decorating, "_on_shared_tasks", [])

    def make(**settings):
        app = Celery("proj", broker="memory://", fixups=[])
        app.conf.update({"result_expires": None, "beat_schedule": {}, **settings})
        return app

    return make


@pytest.fixture
def app(new_app):
    return new_app()
