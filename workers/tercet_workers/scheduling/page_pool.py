"""Accounting for one model's hot KV pages. A page is only a number here; the back end has the memory.

Each page is in one state:

    free       It has no content.
    held       One or more sequences use it.
    evictable  It is cached: no sequence holds it, but its key finds it until its memory is needed.
    dirty      It is cached, and must be offloaded to a lower tier before it becomes evictable.
    retained   It is cached for a sequence that will soon be back, so it is offloaded or evicted last.

Only full pages have keys, and a page with a key is never written again. In any state, a page can also be
pinned while another thread copies it. A pinned page is not allocated.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice, takewhile

OnChange = Callable[[bytes], None]
"""Called, on any thread, with each key that a tier may have gained or lost."""


class PagePool:
    """The state of every hot page, and the index from keys to pages. `KVCacheManager` has its lock."""

    def __init__(self, size: int, *, offloads: bool = False, changed: OnChange = lambda _: None) -> None:
        """Set `offloads` if there is a lower tier."""
        self.size = size
        self._offloads = offloads
        self._changed = changed
        # A stack, so that memory already touched is used first.
        self._free = OrderedDict.fromkeys(reversed(range(size)))
        self._holders: Counter[int] = Counter()
        # Both have the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._dirty: OrderedDict[int, None] = OrderedDict()
        self._released = self._dirty if offloads else self._evictable
        # The newest is given up first, since its sequence is likely to be the last back.
        self._retained: OrderedDict[int, None] = OrderedDict()
        self._pins: Counter[int] = Counter()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._page_of

    @property
    def used(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._evictable) + len(self._dirty) + len(self._retained)

    @property
    def available(self) -> int:
        """How many pages no sequence holds. Each is ready, or will be once it is offloaded or unpinned."""
        return self.size - len(self._holders)

    @property
    def ready(self) -> int:
        """How many pages can be allocated now."""
        reusable = len(self._free) + len(self._evictable) + (0 if self._offloads else len(self._retained))
        return reusable - sum(map(self._is_reusable, self._pins)) if self._pins else reusable

    def keys(self) -> list[bytes]:
        """Every key, most recently used first."""
        held = [page for page in self._holders if page in self._key_of]
        cached = (*self._retained, *reversed(self._dirty), *reversed(self._evictable))
        return [self._key_of[page] for page in (*held, *cached)]

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are here. The next `allocate` may evict any that is not held."""
        return [self._page_of[key] for key in takewhile(self._page_of.__contains__, keys)]

    def available_among(self, pages: Iterable[int]) -> int:
        return sum(page not in self._holders for page in pages)

    def ready_among(self, pages: Iterable[int]) -> int:
        return sum(self._is_reusable(page) and page not in self._pins for page in pages)

    def hold(self, pages: Iterable[int]) -> None:
        """Add a reference to each page. The caller owns the references until it calls `free`."""
        for page in pages:
            self._unlist(page)
            self._holders[page] += 1

    def allocate(self) -> int:
        """Hold an empty page for the caller alone, evicting one if none is free. `ready` must not be 0."""
        candidates = chain(reversed(self._free), self._evictable, reversed(self._retained))
        page = next(it for it in candidates if it not in self._pins)
        self.hold([page])
        if key := self._key_of.pop(page, None):
            del self._page_of[key]
            self._changed(key)
        return page

    def set_key(self, page: int, key: bytes) -> None:
        """Make a held, full page findable. If another page has that key already, this one stays private."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key
            self._changed(key)

    def free(self, pages: Sequence[int]) -> None:
        """Drop a reference to each page. Those with keys stay cached.

        A sequence's later pages will be evicted first, since they are of no use without the earlier ones.
        """
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                (self._released if page in self._key_of else self._free)[page] = None

    def pin(self, pages: Iterable[int]) -> None:
        """Keep the pages from being allocated until `unpin`. Their state and eviction order stay the same."""
        self._pins.update(pages)

    def unpin(self, pages: Iterable[int]) -> None:
        self._pins -= Counter(pages)

    def retain(self, keys: Iterable[bytes]) -> None:
        """Retain those of the pages that are cached, until they are held, offloaded or `end_retention`."""
        for page in self._cached_pages(keys):
            self._unlist(page)
            self._retained[page] = None

    def end_retention(self, keys: Iterable[bytes], *, offload_first: bool) -> None:
        """Treat the pages as just freed, or else as the next to be offloaded."""
        pages = self._cached_pages(keys)
        for page in pages if offload_first else reversed(pages):
            if page in self._retained:
                self._released[page] = self._retained.pop(page)
            if offload_first and page in self._dirty:
                self._dirty.move_to_end(page, last=False)

    def next_to_offload(self, count: int) -> list[bytes]:
        """The keys of up to `count` pages. These cannot be evicted before `mark_offloaded`."""
        pages = chain(self._dirty, reversed(self._retained)) if self._offloads else ()
        return [self._key_of[page] for page in islice(pages, count)]

    def mark_offloaded(self, key: bytes) -> bool:
        """Make a page from `next_to_offload` evictable. Returns False if it has been wanted again since."""
        page = self._page_of[key]
        if page not in (self._dirty or self._retained):
            return False
        self._unlist(page)
        self._evictable[page] = None
        return True

    def _is_reusable(self, page: int) -> bool:
        retained = not self._offloads and page in self._retained
        return retained or page in self._free or page in self._evictable

    def _cached_pages(self, keys: Iterable[bytes]) -> list[int]:
        pages = (self._page_of.get(key) for key in keys)
        return [page for page in pages if page is not None and page not in self._holders]

    def _unlist(self, page: int) -> None:
        for pages in (self._free, self._evictable, self._dirty, self._retained):
            pages.pop(page, None)
