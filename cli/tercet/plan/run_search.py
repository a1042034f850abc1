"""Runs `tercet plan search`, prints its result and writes its files."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from zlib import crc32

import numpy as np
from rich.console import Console
from rich.progress import Progress

from tercet.common.arguments import Arguments, UsageError, read_slo
from tercet.common.charts import check_chart
from tercet.plan import options, search_output
from tercet.plan.deploy import ManifestBuilder
from tercet.plan.layout import KvStorage
from tercet.plan.options import EXAMPLE_DISK, EXAMPLE_LINK, PlanInputs, price_notes
from tercet.plan.output import Json, as_json
from tercet.plan.replica import Replica
from tercet.plan.search import SLO_SHARE, LayoutSearch, replica_sizes
from tercet.plan.traffic import Traffic, read_traffic


def run_search(arguments: Arguments) -> int:
    """The exit code is 1 if nothing meets the SLO."""
    inputs, out, notes = PlanInputs.of(arguments), arguments["out"], list[str]()
    slo = read_slo(arguments)
    traffic = read_traffic(arguments, slo.tpot, notes)
    storage = _storage(arguments, traffic, notes)
    context = math.ceil(max(traffic.prompts + traffic.outputs) / 1024) * 1024
    builder = ManifestBuilder(inputs, slo, storage, min(context, inputs.model.context))
    search = LayoutSearch(traffic, slo, storage, arguments["max_devices"], builder.divides_model)
    classes = _classes(inputs, arguments, traffic, notes)
    if out:
        with _writing(out):
            check_chart(out / "frontier.png")
            out.mkdir(parents=True, exist_ok=True)
    with _progress(2 * len(classes)) as begin:
        found = search.run(classes, begin)
    if found and not any(builder.build(it.layout).manifest for it in found):
        found = search.with_single_devices(found, classes)
    deployments = [builder.build(it.layout) for it in found]
    rows = [search_output.describe(*pair, traffic, slo) for pair in zip(found, deployments, strict=True)]
    notes += inputs.notes([role.replica for it in found for role in it.layout.roles.values()])
    chosen = next((index for index, it in enumerate(deployments) if it.manifest), None)
    if chosen is not None:
        notes += search_output.cautions(found[chosen].layout, deployments[chosen], inputs, traffic)
    if found:
        verdict = [search_output.verdict([it.layout for it in found])]
    else:
        verdict = [f"Nothing fits: no layout of up to {search.max_devices:,} devices meets the SLO."]
        verdict += search_output.shortfalls(classes, traffic)
    result: Json = {"model": inputs.model.name, "weights": inputs.weights, "traffic": _summary(traffic)}
    result |= {"verdict": verdict, "layouts": rows, "best_deployable": chosen, "notes": notes}
    shown = search_output.worth_showing(rows)
    if arguments["json"]:
        print(as_json(result))
    else:
        search_output.print_search(result, shown, slo)
    if out:
        labelled = [(search_output.label(rows[index]), found[index]) for index in shown]
        with _writing(out):
            _write(out, result, "" if chosen is None else deployments[chosen].manifest)
            search_output.draw_frontiers(out / "frontier.png", labelled, search, inputs.model.name)
    return 0 if found else 1


def _storage(arguments: Arguments, traffic: Traffic, notes: list[str]) -> KvStorage:
    cold = options.size("--cold", arguments["cold"] or "0")
    if cold and not len(traffic.reuse.tokens):
        cold = 0
        notes.append("no two prompts share a prefix, so the cold tier is left out")
    if not arguments["link"]:
        notes.append(options.LINK_NOTE)
    if cold and not arguments["disk"]:
        notes.append(f"the disk's speed is an example, {EXAMPLE_DISK}; give yours with --disk")
    return KvStorage(
        link=options.speed("--link", arguments["link"] or EXAMPLE_LINK),
        disk=options.speed("--disk", arguments["disk"] or EXAMPLE_DISK),
        warm=options.size("--warm", arguments["warm"]) if arguments["warm"] else None,
        cold=cold,
    )


def _classes(
    inputs: PlanInputs, arguments: Arguments, traffic: Traffic, notes: list[str]
) -> list[list[Replica]]:
    """For each class that can hold most requests, the sizes of replica to try."""
    lengths, context = traffic.prompts + traffic.outputs, inputs.model.context
    usual = int(np.quantile(lengths, SLO_SHARE, method="inverted_cdf"))
    inputs.require_context(usual)
    if overlong := int(np.sum(lengths > context)):
        notes.append(f"{overlong:,} requests are longer than the model's context, and count as misses")
    devices, classes = inputs.devices(arguments["accelerator"], arguments["price"]), []
    notes += price_notes(devices)
    if arguments["warm"] or arguments["cold"]:
        notes += options.tier_notes(devices)
    for replica in map(inputs.replica, devices):
        if sizes := replica_sizes(replica, usual, arguments["max_devices"]):
            classes.append(sizes)
        else:
            needed = replica.devices_needed(usual) or "too many"
            name = replica.device.name
            notes.append(f"the model needs {needed} {name}, or the next count that splits it evenly")
    return classes


@contextmanager
def _progress(steps: int) -> Iterator[Callable[[str], None]]:
    """A bar on a terminal, and otherwise a line for each step."""
    done = count()
    if not sys.stderr.isatty():
        yield lambda what: print(f"[{next(done) + 1}/{steps}] {what}", file=sys.stderr)
        return
    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=steps)
        yield lambda what: bar.update(task, description=what, completed=next(done))


def _summary(traffic: Traffic) -> Json:
    return {
        "requests": len(traffic.arrivals),
        "rate": traffic.rate,
        "mean_input": float(traffic.prompts.mean()),
        "mean_output": float(traffic.outputs.mean()),
        "tool_calls_at_once": traffic.tool_calls_at_once,
    }


def _write(out: Path, result: Json, manifest: str) -> None:
    (out / "plan.json").write_text(as_json(result) + "\n", encoding="utf-8")
    if manifest:
        _keep_if_edited(out / "pool.yaml")
        (out / "pool.yaml").write_text(f"{_stamp(manifest)}\n{manifest}", encoding="utf-8")
    elif (out / "pool.yaml").exists():
        print(f"warning: {out / 'pool.yaml'} is not from this search", file=sys.stderr)
    print(f"Writing {'pool.yaml, ' * bool(manifest)}plan.json and frontier.png in {out}", file=sys.stderr)


def _stamp(manifest: str) -> str:
    """The first line of pool.yaml. Its checksum lets a later search detect edits."""
    return f"# Written by tercet plan search, with the checksum {crc32(manifest.encode()):08x}."


def _keep_if_edited(path: Path) -> None:
    """Renames a pool.yaml that is not as a search wrote it, since users add their own fields to it."""
    if not path.is_file():
        return
    stamp, _, manifest = path.read_text("utf-8", "replace").partition("\n")
    if stamp != _stamp(manifest):
        kept = next(it for n in count(1) if not (it := path.with_name(f"{path.name}.{n}")).exists())
        path.rename(kept)
        print(f"warning: {path} has your own changes, so it is kept as {kept.name}", file=sys.stderr)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--out: cannot write {error.filename or out}: {error.strerror}") from None
