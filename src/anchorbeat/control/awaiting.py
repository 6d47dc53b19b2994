"""The awaitable form of a method: the same code, in a thread."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial, wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, TypeVar

from anchorbeat.model.stdlib import T

P = ParamSpec("P")
S = TypeVar("S")

# How many items of an iterator are fetched with each visit to a thread.
_AT_ONCE = 500


def awaitable(
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The method is looked up by name, so that an override or a patch applies to both forms.
        bound: Callable[..., T] = getattr(self._for_another_thread(), method.__name__)
        return await _in_thread(partial(bound, *args, **kwargs))

    return call


def async_iterable(
    method: Callable[Concatenate[S, P], Iterator[T]],
) -> Callable[Concatenate[S, P], AsyncIterator[T]]:
    @wraps(method)
    async def iterate(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        items = await awaitable(method)(self, *args, **kwargs)
        while some := await _in_thread(lambda: list(islice(items, _AT_ONCE))):
            for item in some:
                yield item

    return iterate


async def _in_thread(call: Callable[[], T]) -> T:
    if "django.conf" not in sys.modules:
        return await asyncio.to_thread(call)
    from asgiref.sync import sync_to_async

    # Django keeps a database connection for each thread. `sync_to_async` picks the thread that has
    # the caller's, as Django's own async queries do.
    return await sync_to_async(call)()
