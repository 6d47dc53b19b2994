"""Python imports this as it starts, in the processes that have this folder on their PYTHONPATH."""

import atexit
import gc
import os
import sys
from types import SimpleNamespace

# The tests start hundreds of short-lived processes, and these steps shorten each start. The
# benchmarks start theirs with the same helper, and must measure them as users have them.
if "ANCHORBEAT_TEST_QUICK_START" in os.environ:
    # At the usual threshold, the garbage collector takes a seventh of the time of the imports.
    gc.set_threshold(50_000)
    # A process that ends would free its modules object by object: a quarter of a command's time.
    atexit.register(gc.freeze)
    # Every `celery` command imports prompt_toolkit, which only `celery amqp repl` uses.
    sys.modules["click_repl"] = SimpleNamespace(register_repl=lambda group: None)
    # If Flower is installed, every `celery` command imports it, with Tornado and all that they
    # need. So the commands that have no use for Flower do not find it.
    if sys.orig_argv[1:3] == ["-m", "celery"] and "flower" not in sys.orig_argv:
        sys.modules["flower"] = None

# This gives billiard another default start method, in the way that it chooses spawn on macOS.
method = os.environ.get("ANCHORBEAT_TEST_START_METHOD", "fork")
if method != "fork":
    from importlib.metadata import version

    # Without this, an older Celery's spawned pool runs no task at all, so its users set it too.
    if version("celery").startswith(("5.5.", "5.6.")):
        os.environ["FORKED_BY_MULTIPROCESSING"] = "1"

    # These pools start no process, and must patch the standard library before billiard imports it.
    if not {"gevent", "eventlet"} & set(sys.orig_argv):
        from billiard import context

        context._default_context._default_context = context._concrete_contexts[method]
