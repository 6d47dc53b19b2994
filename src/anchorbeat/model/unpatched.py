"""The standard library as it was before gevent or eventlet patched it."""

import importlib
import sys
from typing import Any


def unpatched(module: str, name: str) -> Any:
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if eventlet and eventlet.is_monkey_patched("thread"):
        return getattr(eventlet.original(module), name)
    if gevent:
        return gevent.get_original(module, name)
    return getattr(importlib.import_module(module), name)
