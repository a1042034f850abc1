"""Measure the operator with many pools, then break things and see that it puts them right.

    KUBECONFIG=empty-cluster.yaml python scripts/bench_operator.py --pools 20 200

The cluster must be only for this, and should have no nodes, so that pods cost nothing. The operator runs as a
process on this machine, with the chart's service account. Its memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tercet_core.settings.process import METRICS_PORT

ROOT = Path(__file__).resolve().parent.parent
QUIET_SECONDS = 20
WATCH_SECONDS = 70
"""Longer than the operator's resync."""
OUTAGE_SECONDS = 120


def run(*command: object, stdin: str | None = None) -> str:
    words = list(map(str, command))
    return subprocess.run(words, input=stdin, stdout=subprocess.PIPE, text=True, check=True).stdout


def seconds_until(condition: Callable[[], object], *, every: float = 2.0) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > 900:
            raise TimeoutError("gave up after 15 minutes")
        time.sleep(every)
    return time.monotonic() - began


class OperatorProcess:
    """The operator, run as a child process so that it can be measured and killed."""

    def __init__(self, kubeconfig: Path, namespace: str) -> None:
        self._environment = os.environ | {
            "KUBECONFIG": str(kubeconfig),
            "TERCET_IMAGE": "tercet:bench",
            "TERCET_NAMESPACES": namespace,
            "TERCET_LOG_LEVEL": "error",
        }
        self.start()

    def start(self) -> None:
        command = [sys.executable, "-m", "tercet", "run", "operator"]
        self.process = subprocess.Popen(command, env=self._environment)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def metric(self, name: str, *, but: str = "") -> float:
        """The sum of its series, without those that have the label value `but`."""
        text = httpx.get(f"http://127.0.0.1:{METRICS_PORT}/metrics", trust_env=False).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and but not in s.labels.values())

    def writes(self) -> float:
        return self.metric("tercet_operator_api_requests_total", but="GET")

    def writes_during(self, seconds: float) -> float:
        before = self.writes()
        time.sleep(seconds)
        return self.writes() - before

    def peak_megabytes(self) -> float:
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())
        return int(kibibytes) * 1024 / 1e6


class BenchPools:
    """A namespace with `count` copies of the demo pool."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.namespace = f"bench-{count}"
        run("kubectl", "create", "namespace", self.namespace)

    def kubectl(self, *arguments: str, stdin: str | None = None) -> str:
        return run("kubectl", "--namespace", self.namespace, *arguments, stdin=stdin)

    def apply(self, mark: str) -> None:
        """Every pool, with a variable that must reach all its Deployments."""
        items = [self._manifest(number, mark) for number in range(self.count)]
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        self.kubectl("apply", "--server-side", "-f", "-", stdin=text)

    def reported(self) -> bool:
        """Status is written after the children, and is cheaper to poll than they are."""
        path = "{range .items[*]}{.metadata.generation}={.status.observedGeneration} {end}"
        pairs = [pair.split("=") for pair in self.kubectl("get", "tpool", "-o", f"jsonpath={path}").split()]
        return sum(wanted == seen for wanted, seen in pairs) == self.count

    def check(self, mark: str) -> int:
        """Fails unless each pool has all that `tercet render` prints, up to date. Returns their number."""
        manifest = json.dumps(self._manifest(0, mark))
        rendered = list(
            yaml.safe_load_all(run(sys.executable, "-m", "tercet", "render", "-", stdin=manifest))
        )
        kinds = ",".join({item["kind"] for item in rendered})
        live = json.loads(self.kubectl("get", kinds, "-l", "tercet.dev/pool", "-o", "json"))["items"]
        if len(live) != self.count * len(rendered):
            raise AssertionError(f"{len(live)} objects, not {self.count * len(rendered)}")
        for item in live:
            if item["kind"] == "Deployment" and mark not in json.dumps(item["spec"]):
                raise AssertionError(f"{item['metadata']['name']} is out of date")
        return len(live)

    @staticmethod
    def _manifest(number: int, mark: str) -> dict[str, Any]:
        manifest: dict[str, Any] = yaml.safe_load((ROOT / "deploy/examples/demo.yaml").read_text())
        manifest["metadata"]["name"] = f"pool-{number}"
        manifest["spec"]["env"] = [{"name": "MARK", "value": mark}]
        return manifest


def install_chart(folder: Path) -> Path:
    """Returns a kubeconfig with the operator's rights. An administrator would skip the server's queues."""
    chart = ROOT / "charts/tercet"
    run("helm", "upgrade", "--install", "tercet", chart, "--namespace", "tercet", "--create-namespace")
    run("kubectl", "wait", "--for=condition=Established", "crd/inferencepools.tercet.dev")
    token = run("kubectl", "--namespace", "tercet", "create", "token", "tercet-operator", "--duration=2h")
    config = json.loads(run("kubectl", "config", "view", "--minify", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": token.strip()}
    (folder / "kubeconfig").write_text(json.dumps(config))
    return folder / "kubeconfig"


def measure(pools: BenchPools, operator: OperatorProcess) -> None:
    began = time.monotonic()
    pools.apply("mark-first")
    seconds_until(pools.reported)
    print(f"  {time.monotonic() - began:.1f} s from the first apply to {pools.check('mark-first')} objects")
    seconds_until(lambda: not operator.writes_during(QUIET_SECONDS))
    print(f"  {operator.writes():.0f} writes until settled")
    print(f"  {operator.writes_during(WATCH_SECONDS):.0f} writes in the next {WATCH_SECONDS} s")
    print(f"  {operator.metric('process_cpu_seconds_total'):.1f} s of CPU", end=", ")
    print(f"{operator.peak_megabytes():.0f} MB at most")

    pools.kubectl("delete", "deployment/pool-1-decode", "--wait=false")
    back = seconds_until(
        lambda: pools.kubectl("get", "deploy/pool-1-decode", "--ignore-not-found"), every=0.05
    )
    pools.kubectl("set", "image", "deployment/pool-2-gateway", "gateway=edited")
    image = ("get", "deploy/pool-2-gateway", "-o", "jsonpath={..image}")
    right = seconds_until(lambda: "edited" not in pools.kubectl(*image), every=0.05)
    print(f"  a deleted child was back in {back:.2f} s, and an edited one put right in {right:.2f} s")


def kill_operator(pools: BenchPools, operator: OperatorProcess) -> None:
    operator.kill()
    pools.apply("mark-killed")
    operator.start()
    edited = ("get", "deployments", "-o", "jsonpath={..env}")
    seconds_until(lambda: "mark-killed" in pools.kubectl(*edited), every=0.05)
    operator.kill()
    left = pools.kubectl(*edited).count("mark-first")
    operator.start()
    seconds = seconds_until(pools.reported)
    pools.check("mark-killed")
    print(f"  killed with {left} Deployments still to edit: all right {seconds:.1f} s after its restart")


def stop_api_server(pools: BenchPools, operator: OperatorProcess, stop: str, start: str) -> None:
    pools.apply("mark-outage")
    subprocess.run(stop, shell=True, check=True)
    time.sleep(OUTAGE_SECONDS)
    subprocess.run(start, shell=True, check=True)
    seconds = seconds_until(pools.reported)
    pools.check("mark-outage")
    pools.apply("mark-after")
    seconds_until(pools.reported)
    pools.check("mark-after")
    survived = "the same process" if operator.process.poll() is None else "an operator that has exited"
    print(f"  API server away for {OUTAGE_SECONDS} s: all right {seconds:.1f} s later, with {survived}")
    print(f"  {operator.peak_megabytes():.0f} MB at most since the restart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pools", type=int, nargs="+", default=[20, 200], help="faults use the last")
    parser.add_argument("--outage", nargs=2, metavar=("STOP", "START"), help="commands for the API server")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kubeconfig = install_chart(Path(folder))
        for count in options.pools:
            print(f"{count} pools")
            pools = BenchPools(count)
            operator = OperatorProcess(kubeconfig, pools.namespace)
            try:
                measure(pools, operator)
                if count == options.pools[-1]:
                    kill_operator(pools, operator)
                    if options.outage:
                        stop_api_server(pools, operator, *options.outage)
            finally:
                operator.kill()


if __name__ == "__main__":
    main()
