"""Who holds which KV page. No tensors: a page is a number that the back end gives meaning to.

A page is free, held by one or more sequences, or cached: held by nobody, but still findable by its key until
its room is needed. Only full pages have keys, and a page with a key is never written again. With a tier
below, a cached page is unsaved at first, and can be evicted only once it has been copied there.
Cached pages that are kept, for a sequence that will soon be back, go after all others.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence


class PagePool:
    def __init__(
        self, size: int, *, saves: bool = False, changed: Callable[[bytes], None] = lambda key: None
    ) -> None:
        """`changed` hears of each key that comes or goes."""
        self.size = size
        self._changed = changed
        self._free = list(reversed(range(size)))  # A stack, so that memory already touched is used first.
        self._holders: Counter[int] = Counter()
        # Both have the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        self._released = self._unsaved if saves else self._evictable
        # The newest goes first, since its sequence is likely to be the last back.
        self._retained: OrderedDict[int, None] = OrderedDict()
        self._saves = saves
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._page_of

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._evictable) + len(self._unsaved) + len(self._retained)

    @property
    def available(self) -> int:
        """Pages that nobody holds."""
        return self.size - len(self._holders)

    @property
    def ready(self) -> int:
        """Those of the available pages that can be allocated now."""
        return len(self._free) + len(self._evictable) + (0 if self._saves else len(self._retained))

    def keys(self) -> list[bytes]:
        """Most recently used first."""
        held = [page for page in self._holders if page in self._key_of]
        cached = (*self._retained, *reversed(self._unsaved), *reversed(self._evictable))
        return [self._key_of[page] for page in (*held, *cached)]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are here. Valid until the next `allocate`, unless held."""
        found = []
        for key in keys:
            if key not in self._page_of:
                break
            found.append(self._page_of[key])
        return found

    def cost(self, pages: Iterable[int]) -> int:
        """By how much holding these found pages would lower `available`."""
        return sum(page not in self._holders for page in pages)

    def ready_cost(self, pages: Iterable[int]) -> int:
        return sum(page in self._evictable if self._saves else page not in self._holders for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._unlist(page)
            self._holders[page] += 1

    def allocate(self) -> int:
        """Hold an empty page, evicting a cached one if need be. `ready` must not be 0."""
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._evictable.popitem(last=False) if self._evictable else self._retained.popitem()
            del self._page_of[key := self._key_of.pop(page)]
            self._changed(key)
        self._holders[page] = 1
        return page

    def set_key(self, page: int, key: bytes) -> None:
        """Make a held, full page findable. If another has that key already, this one stays private."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self._changed(key)

    def free(self, pages: Sequence[int]) -> None:
        """A sequence's later pages are evicted first, since they are of no use without the earlier ones."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._key_of:
                    self._released[page] = None
                else:
                    self._free.append(page)

    def retain(self, keys: Iterable[bytes]) -> None:
        """Lasts until the page is held, saved or let go."""
        for page in self._cached_pages(keys):
            self._unlist(page)
            self._retained[page] = None

    def end_retention(self, keys: Iterable[bytes], *, first: bool) -> None:
        """They become the next to be saved, if `first`, or else as if just released."""
        pages = self._cached_pages(keys)
        for page in pages if first else reversed(pages):
            if page in self._retained:
                self._released[page] = self._retained.pop(page)
            if first and page in self._unsaved:
                self._unsaved.move_to_end(page, last=False)

    def oldest_unsaved(self) -> tuple[int, bytes] | None:
        page = next(
            iter(self._unsaved) if self._unsaved or not self._saves else reversed(self._retained), None
        )
        return None if page is None else (page, self._key_of[page])

    def saved(self, page: int) -> None:
        self._unlist(page)
        self._evictable[page] = None

    def check(self, held: Iterable[int]) -> None:
        """Raise unless every page is accounted for, given every sequence's pages."""
        cached = [*self._evictable, *self._unsaved, *self._retained]
        if self._holders != Counter(held):
            raise AssertionError("the pages held are not those of the sequences")
        if sorted([*self._free, *cached, *self._holders]) != list(range(self.size)):
            raise AssertionError("a page is lost, or in two states")
        if self._page_of != {key: page for page, key in self._key_of.items()}:
            raise AssertionError("keys and pages disagree")
        if set(cached) - self._key_of.keys() or self._key_of.keys() & set(self._free):
            raise AssertionError("a cached page has no key, or a free page has one")

    def _cached_pages(self, keys: Iterable[bytes]) -> list[int]:
        pages = (self._page_of.get(key) for key in keys)
        return [page for page in pages if page is not None and page not in self._holders]

    def _unlist(self, page: int) -> None:
        for pages in (self._evictable, self._unsaved, self._retained):
            pages.pop(page, None)
