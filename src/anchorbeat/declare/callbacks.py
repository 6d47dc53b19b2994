"""A `when` or `for_each` function, made to give its answer even if it is async."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.run import Run

_END = object()


@dataclass(frozen=True, repr=False)
class Callback:
    keyword: str
    function: Callable[[Run], Any]

    def __call__(self, run: Run) -> Any:
        # Only the answer tells: a lambda may return a coroutine, which is true whatever it says.
        answer = self.function(run)
        if self.keyword == "for_each":
            return _items(answer)
        while inspect.isawaitable(answer):
            answer = asyncio.run(_awaited(answer))
        if inspect.isroutine(answer) or inspect.isgenerator(answer) or inspect.isasyncgen(answer):
            raise InvalidSchedule(
                f"when= returned {shown(answer)}, which is always true: return True or False"
            )
        return answer

    def __repr__(self) -> str:
        return repr(self.function)

    @property
    def __wrapped__(self) -> Any:
        """The code behind it, by which entries share their threads."""
        return self.function


def _items(answer: Any) -> Iterator[Any]:
    with closing(asyncio.Runner()) as runner:  # It makes no event loop until one is needed.
        while inspect.isawaitable(answer):
            answer = runner.run(_awaited(answer))
        # Django's querysets can be read either way.
        if hasattr(answer, "__iter__") or not isinstance(answer, AsyncIterable):
            yield from answer
            return
        items = aiter(answer)
        while (item := runner.run(_awaited(anext(items, _END)))) is not _END:
            yield item


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
