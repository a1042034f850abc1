"""One request, sent along each path that its KV can take. Every step checks that the KV really took it."""

import functools
from dataclasses import dataclass, field

import numpy as np

from support.sessions import new_tenant, random_prompt, session
from support.wire import Wire
from tercet_core.models.engine_shape import read_shape
from tercet_proto.encodings import FORMAT_NAMES
from tercet_proto.kv_spec import KvSpec
from tercet_proto.v1 import worker_pb2 as pb

PROMPT_TOKENS, OUTPUT_TOKENS, MOVED_AFTER = 125, 12, 6
"""The output fills the fourth page, so a migration moves KV that prefill computed and KV that decode did."""
_SAMPLING = {"top_logprobs": 64}


@dataclass
class KvPaths:
    model: str
    prompt: list
    tenant: str = field(default_factory=new_tenant)
    answers: dict = field(default_factory=dict)
    """For each path, the output's tokens and their logprobs entries."""

    async def alone(self, decode):
        assert (await self._generate("alone", decode)).report.cached_tokens == 0

    async def handoff(self, prefill, decode):
        async with session(prefill.address) as sender:
            run = await self._generate("handoff", decode, prefill=sender.peer)
        assert run.report.transferred_tokens == 96

    async def tier(self, name, decode):
        """Other work takes the whole hot tier, and the request comes again."""
        async with session(decode.address) as opened:
            (model,) = (it for it in opened.info.models if it.name == self.model)
            hot_bytes = decode.settings.hot_bytes // len(opened.info.models)
            hot_tokens = 32 * hot_bytes // KvSpec.of(model).page_bytes(FORMAT_NAMES[model.kv_formats[0]])
            for _ in range(-(-hot_tokens // model.max_tokens)):
                await opened.generate(random_prompt(model.max_tokens - 1), 1, model=self.model)
        before = decode.metric("tercet_kv_read_pages_total", tier=name)
        run = await self._generate(name, decode)
        assert run.report.cached_tokens == 96
        assert decode.metric("tercet_kv_read_pages_total", tier=name) - before == 3

    async def migration(self, old, new):
        """Resumes the handoff's sequence as a gateway does when its worker drains."""
        tokens, logprobs = (part[:MOVED_AFTER] for part in self.answers["handoff"])
        with Wire(old) as wire:  # A new address each time, since a worker avoids a source that was slow once.
            async with session(wire.address) as source:
                run = await self._generate(
                    "migration", new, output=tokens, source=pb.Source(peer=source.peer, pages=4)
                )
        assert run.report.cached_tokens == PROMPT_TOKENS
        self.answers["migration"] = tokens + run.tokens, logprobs + run.logprobs

    def differences(self, reference):
        """[path][position]: how far any of the likeliest tokens is from `reference(tokens, lengths)`."""
        lengths = [*range(len(self.prompt), len(self.prompt) + OUTPUT_TOKENS)]
        expected = functools.cache(lambda *output: reference([*self.prompt, *output], lengths))
        return np.array(
            [
                np.abs(right[list(entry.top_tokens)] - list(entry.top_logprobs)).max()
                for tokens, logprobs in self.answers.values()
                for entry, right in zip(logprobs, expected(*tokens), strict=True)
            ]
        ).reshape(-1, OUTPUT_TOKENS)

    async def _generate(self, path, decode, **fields):
        async with session(decode.address) as opened:
            fields |= {"model": self.model, "tenant": self.tenant, "sampling": _SAMPLING}
            run = await opened.generate(self.prompt, OUTPUT_TOKENS, **fields)
        assert run.failure is None
        self.answers[path] = run.tokens, run.logprobs
        return run


def assert_within(differences, tolerance, folder):
    """In a tiny mixture, 15% of positions may exceed it, since rounding decides between tied experts."""
    rerouted = int(0.15 * OUTPUT_TOKENS) if read_shape(folder).experts else 0
    assert (~(differences < tolerance)).sum(axis=1).max() <= rerouted, differences
