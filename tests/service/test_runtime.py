import gc
import weakref

from celery import Celery

from anchorbeat.service.runtime import _loading


def test_garbage_that_exists_while_a_page_is_loaded_is_still_collected():
    with _loading():
        garbage = Celery(set_as_current=False).signature("cycle")
        garbage["itself"], reference = garbage, weakref.ref(garbage)
        del garbage
    gc.collect()
    assert reference() is None and gc.isenabled()
