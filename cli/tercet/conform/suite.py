"""Connects to a worker, runs the rules for its role in order, and prints each verdict as it comes."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import grpc

from tercet.conform.errors import NotTestedError, ViolationError
from tercet.conform.expected import Expected
from tercet.conform.peer import serving_peer
from tercet.conform.reference.model import ReferenceModel
from tercet.conform.rules import arithmetic, bulk, cache, common, decode, handoff, prefill, scoring, windows
from tercet.conform.rules.base import ConformanceRule
from tercet.conform.worker import WorkerUnderTest
from tercet_core.errors import ManifestError, ModelNotFoundError, TercetError
from tercet_core.models.files import fetch_model
from tercet_core.runtime.credentials import PoolCredentials
from tercet_core.runtime.logs import printable
from tercet_core.settings.process import CredentialSettings, ModelSettings
from tercet_proto.keys import PAGE_TOKENS
from tercet_proto.transport import SILENCE_SECONDS, join_address, open_channel
from tercet_proto.v1 import worker_pb2 as pb
from tercet_proto.v1.worker_pb2_grpc import WorkerStub

Verdict = Literal["pass", "FAIL", "skip"]

_LAST = [*arithmetic.RULES, *cache.RULES, *common.LAST]
_RULES = {
    pb.ROLE_PREFILL: [*common.FIRST, *prefill.RULES, *windows.PREFILL, *bulk.RULES, *_LAST],
    pb.ROLE_DECODE: [*common.FIRST, *decode.RULES, *scoring.RULES, *handoff.RULES, *windows.DECODE, *_LAST],
}
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?")


@dataclass(frozen=True, slots=True)
class ConformOptions:
    """The options of `tercet conform`."""

    model: str | None = None
    model_files: Path | None = None
    dial: str = "127.0.0.1"
    listen: str | None = None
    rules: Sequence[str] = ()
    rule_seconds: float = 300
    drain: bool = False
    secrets: Path | None = None
    tls: Path | None = None
    tls_name: str | None = None


async def conform(address: str, options: ConformOptions, write: Callable[[str], None]) -> bool:
    """Returns whether no rule failed."""

    def report(line: str) -> None:
        write(printable(line))

    host, port = _parse_address(address)
    if not port:
        raise ManifestError(f"{address!r} has no port; write it like 127.0.0.1:9000")
    if bool(options.tls) != bool(options.tls_name):
        raise ManifestError("give both --tls and --tls-name, or neither")
    tls_name = options.tls_name or ""
    trust = CredentialSettings(secrets_dir=options.secrets, tls_dir=options.tls, tls_name=tls_name)
    dial, credentials = _parse_address(options.dial), PoolCredentials(trust)
    async with AsyncExitStack() as stack:
        channel = await stack.enter_async_context(open_channel(join_address(host, port), credentials))
        info = await _describe(channel, address)
        rules, model = _choose_rules(_RULES[info.role], options.rules), _choose_model(info, options.model)
        reference = await asyncio.to_thread(_reference, model, options.model_files)
        expected = Expected(reference, model.max_tokens)
        if model.max_tokens < (needed := (expected.pages + 1) * PAGE_TOKENS):
            raise TercetError(f"the worker holds {model.max_tokens} tokens; the rules need {needed}")
        if not (options.rules or reference.shape.sliding_window):
            rules = [rule for rule in rules if rule not in (*windows.PREFILL, *windows.DECODE)]
        role = "decode" if info.role == pb.ROLE_DECODE else "prefill"
        peer = await stack.enter_async_context(serving_peer(*dial, options.listen, credentials.tls))
        report(f"{address} is a {role} worker ({info.implementation}); testing it with {model.name}")
        worker = WorkerUnderTest(
            host, port, trust, channel, info, model, reference, expected, peer, options.drain
        )
        return await _run(rules, worker, options.rule_seconds, report)


async def _run(
    rules: Sequence[ConformanceRule], worker: WorkerUnderTest, seconds: float, report: Callable[[str], None]
) -> bool:
    failed: set[str] = set()
    counts: Counter[Verdict] = Counter()
    width = max(len(rule.name) for rule in rules)
    for rule in rules:
        verdict, why = await _run_rule(rule, worker, failed, seconds)
        counts[verdict] += 1
        if verdict == "FAIL":
            failed.add(rule.name)
        report(f"{verdict}  {rule.name:{width}}  {rule.statement}")
        if why:
            report(f"      {'':{width}}  -> {why}")
    report(f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped")
    return not failed


async def _run_rule(
    rule: ConformanceRule, worker: WorkerUnderTest, failed: Collection[str], seconds: float
) -> tuple[Verdict, str]:
    if causes := [name for name in rule.needs if name in failed]:
        return "skip", f"it depends on {causes[0]}, which failed"
    try:
        async with asyncio.timeout(seconds):
            return "pass", await rule.check(worker) or ""
    except NotTestedError as reason:
        return "skip", str(reason)
    except ViolationError as violation:
        return "FAIL", str(violation)
    except grpc.aio.AioRpcError as error:
        return "FAIL", f"a call ended with {error.code().name}: {error.details()}"
    except asyncio.InvalidStateError:  # What gRPC raises for a write to a call that has ended.
        return "FAIL", "the worker ended the session"
    except TimeoutError:
        return "FAIL", f"it was not done after {seconds:g} s; a slow worker needs a longer --timeout"


async def _describe(channel: grpc.aio.Channel, address: str) -> pb.WorkerInfo:
    try:
        info = await WorkerStub(channel).Describe(pb.DescribeRequest(), timeout=SILENCE_SECONDS)
    except grpc.aio.AioRpcError as error:
        message = f"no tercet.v1 worker answers at {address} ({error.code().name}: {error.details()})"
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            message = f"the worker at {address} wants its pool's secret; give it with --secrets"
        raise TercetError(printable(message)) from None
    if info.role not in _RULES or not info.models:
        raise TercetError(f"the worker at {address} must name its role and a model in Describe")
    return info


def _choose_rules(rules: list[ConformanceRule], names: Sequence[str]) -> list[ConformanceRule]:
    known = [rule.name for rule in rules]
    if unknown := [name for name in names if name not in known]:
        raise ManifestError(f"this worker's role has no rule {unknown[0]!r}; it has {', '.join(known)}")
    return [rule for rule in rules if not names or rule.name in names]


def _choose_model(info: pb.WorkerInfo, name: str | None) -> pb.ModelInfo:
    model = next((model for model in info.models if name in (None, model.name)), None)
    if model is None:
        raise ManifestError(f"the worker has no model {name!r}; it has {[m.name for m in info.models]}")
    return model


def _reference(model: pb.ModelInfo, files: Path | None) -> ReferenceModel:
    source = str(files.absolute()) if files else model.source
    settings = ModelSettings(name=model.name, source=source, revision=model.revision or None)
    try:
        if not source:
            raise ModelNotFoundError("the worker names no source for its model")
        return ReferenceModel.read(fetch_model(settings, weights=True, progress=True))
    except ModelNotFoundError as error:
        advice = "" if files else "; say where a copy of the worker's model is with --model-files"
        raise ModelNotFoundError(printable(f"{error}{advice}")) from None


def _parse_address(address: str) -> tuple[str, int]:
    """The port is 0 if there is none."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match[3] or 0) > 65535:
        raise ManifestError(f"{address!r} is not an address; write it like 127.0.0.1:9000 or [::1]:9000")
    return match[1] or match[2], int(match[3] or 0)
