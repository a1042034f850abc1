"""Turns one vLLM engine's KV events into the page keys that gateways route by. There is no I/O here.

A gateway sends a prompt's root key as its `cache_salt`, so keys chained from the salt equal the gateway's
own, for each tenant and adapter. From an image onwards they do not, and so match no prompt.
"""

import hashlib
import re
import struct
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

Event = Mapping[str, Any]
BlockHash = int | bytes
_Block = tuple[bytes, bytes, bytes]
"""The key of the last page that is whole at its end, the tokens after that, and the short keys of the pages
that end in it. A plain tuple of bytes costs the garbage collector nothing."""

# These two and `_next_block` repeat `tercet_proto.keys`, which vLLM's environment lacks.
PAGE_TOKENS = 32
SHORT_KEY_BYTES = 8

_PAGE_BYTES = 4 * PAGE_TOKENS
_ROOT_KEY = re.compile("[0-9a-f]{64}")
_MEDIA = (None, "GPU", "CPU")
"""The hot tier is `GPU` on any device, and the warm one `CPU`. Others need not announce their removals."""
_WHOLE_CONTEXT = (None, "full_attention", "mla_attention", "sink_full_attention")
"""The kinds of layer that keep a block for every part of a prompt."""
_REMOVED_BLOCKS = 4096
"""The warm tier names a block by its hash alone, and may do so a few steps after the hot tier removed it."""


class CachedPages:
    """The pages that one engine holds in any tier."""

    def __init__(self, max_blocks: int) -> None:
        self.hybrid = False
        """Some layers keep only a window or a state, so a prompt whose pages are here may still miss."""
        self._max_blocks = max_blocks
        self._group: int | None = None
        """Of a hybrid model's groups of layers, the one that is followed."""
        self._keyed = self._missed = False
        self._copies: dict[BlockHash, int] = {}
        """A tier can hold a block more than once, and announces each copy."""
        self._blocks: dict[BlockHash, _Block] = {}
        self._removed: OrderedDict[BlockHash, _Block] = OrderedDict()
        self._pages: dict[bytes, int] = {}
        """How many blocks hold each page. Blocks that are longer than a page can begin alike."""
        self._held_before: dict[bytes, bool] = {}

    @property
    def complete(self) -> bool:
        """Whether the events have proved readable, and none was missed."""
        return self._keyed and not self._missed

    @property
    def keys(self) -> Collection[bytes]:
        return self._pages.keys()

    def apply(self, event: Event) -> None:
        if event["type"] == "AllBlocksCleared":
            self.clear(missed=False)
        elif event["type"] == "BlockStored" and self._follows(event):
            self._store(event)
        elif event["type"] == "BlockRemoved" and self._is_followed(event):
            for block_hash in event["block_hashes"]:
                self._remove(block_hash)

    def clear(self, *, missed: bool) -> None:
        """`missed`: the engine may still hold blocks, which will never be announced again."""
        self._held_before = dict.fromkeys(self._pages, True) | self._held_before
        self._copies, self._blocks, self._pages, self._missed = {}, {}, {}, missed

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The keys that were added, and those that were removed, since the last call."""
        before, self._held_before = self._held_before, {}
        added = [key for key, held in before.items() if not held and key in self._pages]
        return added, [key for key, held in before.items() if held and key not in self._pages]

    def _follows(self, stored: Event) -> bool:
        """Learns the groups from the hot tier's events, since the others need not name their kind."""
        if stored["token_ids"]:
            if stored.get("kv_cache_spec_kind") not in _WHOLE_CONTEXT:
                self.hybrid = True
            elif self._group is None:
                self._group = stored.get("group_idx") or 0
        return self._is_followed(stored)

    def _is_followed(self, event: Event) -> bool:
        return (event.get("group_idx") or 0) == self._group and event.get("medium") in _MEDIA

    def _store(self, event: Event) -> None:
        hashes, tokens, size = event["block_hashes"], event["token_ids"], event["block_size"]
        if len(self._copies) + len(hashes) > self._max_blocks:
            self.clear(missed=True)
            return
        parent = self._parent(event) if tokens and len(tokens) == size * len(hashes) else None
        for index, block_hash in enumerate(hashes):
            self._copies[block_hash] = self._copies.get(block_hash, 0) + 1
            block = self._known(block_hash)
            parent = block or (parent and _next_block(parent, tokens[index * size : (index + 1) * size]))
            if parent and block_hash not in self._blocks:
                self._removed.pop(block_hash, None)
                self._blocks[block_hash], self._keyed = parent, True
                self._count(parent, +1)

    def _remove(self, block_hash: BlockHash) -> None:
        if (copies := self._copies.pop(block_hash, 0)) > 1:
            self._copies[block_hash] = copies - 1
        elif block := self._blocks.pop(block_hash, None):
            self._count(block, -1)
            self._removed[block_hash] = block
            if len(self._removed) > _REMOVED_BLOCKS:
                self._removed.popitem(last=False)

    def _parent(self, event: Event) -> _Block | None:
        if (parent_hash := event["parent_block_hash"]) is not None:
            return self._known(parent_hash)
        root = _root_key((event.get("extra_keys") or [None])[0] or ())
        return (root, b"", b"") if root else None

    def _known(self, block_hash: BlockHash) -> _Block | None:
        return self._blocks.get(block_hash) or self._removed.get(block_hash)

    def _count(self, block: _Block, change: int) -> None:
        short_keys = block[2]
        for start in range(0, len(short_keys), SHORT_KEY_BYTES):
            key = short_keys[start : start + SHORT_KEY_BYTES]
            count = self._pages.pop(key, 0)
            self._held_before.setdefault(key, count > 0)
            if count + change:
                self._pages[key] = count + change


def _root_key(extra_keys: Iterable[object]) -> bytes | None:
    """A first block's extra keys are its adapter's name, its images and its salt, all without labels."""
    salts = (it for it in extra_keys if isinstance(it, str) and _ROOT_KEY.fullmatch(it))
    return next(map(bytes.fromhex, salts), None)


def _next_block(parent: _Block, tokens: Sequence[int]) -> _Block:
    key, data, short_keys = parent[0], parent[1] + struct.pack(f"<{len(tokens)}I", *tokens), b""
    whole = len(data) - len(data) % _PAGE_BYTES
    for start in range(0, whole, _PAGE_BYTES):
        key = hashlib.sha256(key + data[start : start + _PAGE_BYTES]).digest()
        short_keys += key[:SHORT_KEY_BYTES]
    return key, data[whole:], short_keys
