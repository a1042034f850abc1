"""The gateway's side of the worker protocol, in its plainest form."""

import asyncio
import itertools
import random
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from tercet_proto.keys import SHORT_KEY_BYTES
from tercet_proto.transport import open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

_tenants = itertools.count()


def new_tenant():
    """Nothing is cached for it."""
    return f"tenant-{next(_tenants)}"


def random_prompt(length, seed=0, vocabulary=320):
    return random.Random(f"{length} {seed}").choices(range(3, vocabulary), k=length)


def short_keys_in(data):
    return {data[at : at + SHORT_KEY_BYTES] for at in range(0, len(data), SHORT_KEY_BYTES)}


@dataclass
class Run:
    """What has been heard of one sequence."""

    id: int
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    reports: list = field(default_factory=list)
    finish: int = pb.FINISH_UNSPECIFIED
    failure: pb.Failure | None = None
    began: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def report(self):
        (report,) = self.reports
        return report

    @property
    def answer(self):
        """Equal only if the arithmetic was the same to the bit."""
        assert self.failure is None
        return self.tokens, [entry.logprob for entry in self.logprobs]

    def hear(self, event):
        assert not self.ended.is_set()
        assert not (self.tokens and event.prompt_logprobs)
        self.prompt_logprobs += event.prompt_logprobs
        self.tokens += event.tokens
        self.logprobs += event.logprobs
        self.finish = event.finish
        if event.HasField("prompt"):
            self.reports.append(event.prompt)
        if event.HasField("failure"):
            self.failure = event.failure
        if self.tokens:
            self.began.set()
        if self.finish or self.failure:
            self.ended.set()

    async def result(self):
        await asyncio.wait_for(self.ended.wait(), 200)
        return self


class Session:
    def __init__(self, address, call, first):
        self.call = call
        self.info = first.info
        self.model = first.info.models[0]
        self.peer = pb.Peer(address=address, instance=first.info.instance)
        self.updates = [first]
        self._runs = {}
        self._writing = asyncio.Lock()

    async def start(self, prompt, max_tokens=8, **fields):
        (run,) = await self.start_together([prompt], max_tokens, **fields)
        return run

    async def start_together(self, prompts, max_tokens=8, **fields):
        """In one command, so that the worker has them all before its next step."""
        runs, starts = [], []
        for prompt in prompts:
            run = self._runs[len(self._runs)] = Run(len(self._runs))
            defaults = {"model": self.model.name, "tenant": new_tenant(), "sampling": {"top_logprobs": 0}}
            runs.append(run)
            starts.append(pb.Start(id=run.id, prompt=prompt, max_tokens=max_tokens, **(defaults | fields)))
        await self.send(starts=starts)
        return runs

    async def generate(self, prompt, max_tokens=8, **fields):
        return await (await self.start(prompt, max_tokens, **fields)).result()

    async def send(self, **command):
        async with self._writing:
            await self.call.write(pb.Command(**command))

    async def until(self, condition, seconds=30):
        """Wait for a new update of which the condition holds."""
        seen = len(self.updates)
        async with asyncio.timeout(seconds):
            while not any(map(condition, self.updates[seen:])):  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    async def until_empty(self):
        await self.until(lambda update: not (update.load.used_pages or update.load.waiting))

    async def listen(self):
        while isinstance(update := await self.call.read(), pb.Update):
            self.updates.append(update)
            for event in update.events:
                self._runs[event.id].hear(event)


@asynccontextmanager
async def session(address):
    async with open_channel(address) as channel:
        call = WorkerStub(channel).Session(wait_for_ready=True)
        opened = Session(address, call, await call.read())
        listener = asyncio.create_task(opened.listen())
        try:
            yield opened
        finally:
            call.cancel()
            (outcome,) = await asyncio.gather(listener, return_exceptions=True)
    assert not isinstance(outcome, AssertionError), outcome
