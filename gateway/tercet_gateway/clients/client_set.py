"""A running link for each worker that discovery lists. Once unlisted, it stays until its work has ended."""

import asyncio
from collections.abc import Callable, Collection
from functools import partial
from typing import Generic, Protocol, TypeVar


class ManagedClient(Protocol):
    listed: bool
    """Once False, the link takes nothing new and ends when the last of its work does."""

    async def run(self, ended: Callable[[], None]) -> None:
        """Keep in touch with the worker. `ended` is called the moment that the link is of no more use."""


_Key = TypeVar("_Key")
_Link = TypeVar("_Link", bound=ManagedClient)


class ClientSet(Generic[_Key, _Link]):
    def __init__(self, new_link: Callable[[_Key], _Link]) -> None:
        self.all: dict[_Key, _Link] = {}
        self._new_link = new_link
        self._tasks: set[asyncio.Task[None]] = set()

    def listed(self) -> list[_Link]:
        return [link for link in self.all.values() if link.listed]

    def update(self, keys: Collection[_Key]) -> None:
        for key in keys:
            if key not in self.all:
                self.all[key] = link = self._new_link(key)
                task = asyncio.create_task(link.run(partial(self.all.__delitem__, key)))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
        wanted = set(keys)
        for key, link in self.all.items():
            link.listed = key in wanted

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
