"""Who can reach a pool under `tercet up`."""

import json
import re

import grpc
import psutil
import pytest

from gateway.harness import http
from support.checkpoints import write_checkpoint
from support.processes import needs_ipv6, wait_until
from support.up import Up
from tercet_proto.transport import CHANNEL_OPTIONS

ASKED = {"model": "smol", "prompt": "The dog", "max_tokens": 1}
FOREIGN = [
    {"Host": "rebound.example"},
    {"Host": "localhost.rebound.example:8000"},
    {"Origin": "https://page.example"},
    {"Origin": "null"},
]
LOCAL = [{}, {"Host": "LOCALHOST:1"}, {"Host": "[::1]:8000"}, {"Origin": "http://localhost:3000"}]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny"))
    spec = {"models": [{"name": "smol", "source": str(folder)}], "tools": {"builtin": ["python"]}}
    pool = {
        "apiVersion": "tercet.dev/v1alpha1",
        "kind": "InferencePool",
        "metadata": {"name": "a"},
        "spec": spec,
    }
    (folder / "pool.json").write_text(json.dumps(pool))
    return folder / "pool.json"


def listeners(up):
    processes = [psutil.Process(up.popen.pid), *up.children()]
    return [
        it.laddr for each in processes for it in each.net_connections() if it.status == psutil.CONN_LISTEN
    ]


def test_by_default_no_web_page_and_no_other_local_program_gets_in(manifest):
    with Up(manifest) as up:
        up.wait_ready()
        assert {address.ip.removeprefix("::ffff:") for address in listeners(up)} == {"127.0.0.1"}
        pages = [f"{up.url}/v1/models", *re.findall(r"http://\S+/(?:metrics|targets)", up.stdout)]
        assert len(pages) == 6
        for headers, status in [(it, 403) for it in FOREIGN] + [(it, 200) for it in LOCAL]:
            assert {http.get(url, headers=headers).status_code for url in pages} == {status}, headers
            assert http.post(f"{up.url}/v1/completions", json=ASKED, headers=headers).status_code == status
        for address in set(re.findall(r"connected to \w+ worker (\S+)", up.stderr)):
            with (
                grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel,
                pytest.raises(grpc.RpcError) as error,
            ):
                channel.unary_unary("/tercet.v1.Worker/Describe")(b"", timeout=20)
            assert error.value.code() == grpc.StatusCode.UNAUTHENTICATED
        assert up.stderr.count("connected to") == 3


def test_on_another_address_only_the_api_is_open_and_its_keys_are_reloaded(manifest, tmp_path):
    def status(key):
        headers = {"Authorization": f"Bearer {key}", "Host": "pool.example"}
        return http.post(f"{up.url}/v1/completions", json=ASKED, headers=headers).status_code

    (keys := tmp_path / "keys.txt").write_text("first\r\n", "utf-16")
    with Up(manifest, "--host", "0.0.0.0", "--keys", "keys.txt", cwd=tmp_path) as up:
        up.wait_ready()
        assert [it for it in listeners(up) if not it.ip.endswith("127.0.0.1")] == [("0.0.0.0", up.port)]
        assert (status("first"), status("second")) == (200, 401) and "Bearer $KEY" in up.stdout
        keys.write_text("second\n")
        wait_until(lambda: (status("first"), status("second")) == (401, 200), "the new key")


@needs_ipv6
def test_on_ipv6_loopback_it_needs_no_keys_and_prints_a_url_with_brackets(manifest):
    with Up(manifest, "--host", "::1") as up:
        url = f"http://[::1]:{up.port}/v1"
        assert f"curl '{url}/" in up.wait_ready().stdout
        assert [it for it in listeners(up) if not it.ip.endswith("127.0.0.1")] == [("::1", up.port)]
        assert http.post(f"{url}/completions", json=ASKED).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "needs API keys"),
        (["--host", "::"], "needs API keys"),
        (["--host", ""], "not an IP address"),
        (["--host", "0.0.0.0", "--keys", "empty"], "has no API keys"),
        (["--keys", "missing"], "cannot read the API keys"),
        (["--host", "192.0.2.1", "--keys", "good"], "not an address of this machine"),
    ],
)
def test_an_open_address_is_refused_without_keys(manifest, tmp_path, arguments, cause):
    (tmp_path / "empty").write_text("# none yet\n")
    (tmp_path / "good").write_text("key\n")
    with Up(manifest, *arguments, cwd=tmp_path) as up:
        assert up.popen.wait(60) and cause in up.stderr and "Traceback" not in up.stderr
