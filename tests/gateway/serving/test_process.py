"""A gateway process: starting, keys, reloading and stopping."""

import signal
import socket

import openai
import pytest

from gateway.harness import QUESTION, client_of, http, tokens
from support.processes import SMOL, Process, gateway, running, wait_until, worker
from tercet_core.errors import ModelNotFoundError, UnsupportedModelError
from tercet_gateway.tenants.keys import read_keys

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def decode():
    with running(worker("decode")) as workers:
        yield workers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (folder / "keys").mkdir()
    (folder / "keys/acme").write_text("acme-1\nacme-2\n")
    (folder / "keys/zenith").write_text("zenith-1")
    return folder


@pytest.fixture(scope="module")
def guarded(decode, folder):
    settings = gateway([], decode, keys_dir=folder / "keys", tenant_header="X-Team").settings
    (folder / "settings.json").write_text(settings.to_json())
    with running(Process(settings, arguments=["--settings", str(folder / "settings.json")])) as (process,):
        yield process


def status(process, key):
    return http.get(f"{process.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).status_code


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_key_files_are_read_as_people_and_kubernetes_save_them(tmp_path, encoding):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/acme").write_bytes("one\r\n\r\n  two  ".encode(encoding))
    (tmp_path / "acme").symlink_to("..data/acme")
    for name in (".acme.swp", "acme~"):
        (tmp_path / name).write_text("revoked")
    keys = read_keys(tmp_path)
    assert [keys.tenant(key) for key in ("one", "two", "", "on", "revoked")] == [
        "acme",
        "acme",
        None,
        None,
        None,
    ]


def test_every_api_call_needs_a_key(guarded):
    for path in ("models", "models/smol", "completions", "chat/completions"):
        method = "GET" if path.startswith("models") else "POST"
        for headers in (
            {},
            {"Authorization": "Bearer"},
            {"Authorization": "Basic acme-1"},
            {"Authorization": b"Bearer \xff"},
        ):
            reply = http.request(method, f"{guarded.url}/v1/{path}", headers=headers)
            assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        client_of(guarded, "acme-3").models.list()
    assert status(guarded, "acme-2") == 200


def test_tenants_do_not_share_cached_prompts(guarded):
    def cached(key, team=None):
        reply = client_of(guarded, key).completions.create(
            model="smol", prompt=tokens(33, 0), max_tokens=1, extra_headers={"X-Team": team} if team else {}
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached("acme-1"), cached("acme-2"), cached("zenith-1")] == [0, 32, 0]
    assert [cached("zenith-1", "acme"), cached("zenith-1", "acme")] == [0, 32]
    with pytest.raises(openai.BadRequestError, match="X-Team"):
        cached("acme-1", "x" * 300)
    empty = {"Authorization": "Bearer acme-1", "X-Team": ""}
    assert "X-Team" in http.post(f"{guarded.url}/v1/completions", headers=empty).text


def test_a_key_that_two_tenants_have_serves_neither(guarded, folder):
    (folder / "keys/copy").write_text("zenith-1\ncopy-1")
    wait_until(lambda: "copy and zenith have the same API key" in guarded.log(), "the warning")
    assert [status(guarded, key) for key in ("zenith-1", "copy-1")] == [401, 200]
    (folder / "keys/copy").unlink()
    wait_until(lambda: status(guarded, "zenith-1") == 200, "the key to work again")


def test_keys_that_are_gone_are_revoked(guarded, folder):
    (folder / "keys").rename(folder / "away")
    wait_until(lambda: status(guarded, "acme-1") == 401, "the keys to be revoked")
    (folder / "away").rename(folder / "keys")
    wait_until(lambda: status(guarded, "acme-1") == 200, "the keys to work again")


def test_keys_reload_even_while_the_settings_are_broken(guarded, folder):
    (folder / "keys/new").write_text("new-1")
    wait_until(lambda: status(guarded, "new-1") == 200, "the new key to work")
    (folder / "settings.json").write_text("{")
    (folder / "keys/new").unlink()
    wait_until(lambda: status(guarded, "new-1") == 401, "the key to be revoked")
    wait_until(lambda: "keeping the previous settings" in guarded.log(), "the logged error")
    assert status(guarded, "acme-1") == 200
    assert "new-1" not in guarded.log() and "acme-1" not in guarded.log()


def test_a_template_reloads_and_a_broken_one_changes_nothing(guarded, folder):
    def use(template):
        models = (SMOL.model_copy(update={"chat_template": template}),)
        (folder / "settings.json").write_text(
            guarded.settings.model_copy(update={"models": models}).to_json()
        )

    def prompt_tokens():
        client = client_of(guarded, "acme-1")
        return client.chat.completions.create(
            model="smol", messages=QUESTION, max_tokens=1
        ).usage.prompt_tokens

    use("{{ messages[0].content }}")
    wait_until(lambda: prompt_tokens() == 12, "the new template")
    use("{% if %}")
    wait_until(lambda: "mistake on line 1" in guarded.log(), "the logged error")
    assert prompt_tokens() == 12 and guarded.is_ready()


def test_sigterm_fails_readiness_finishes_streams_and_exits(decode):
    with running(gateway([], decode, drain_seconds=600)) as (process,):
        client = client_of(process)
        fields = {"model": "smol", "prompt": "a", "max_tokens": 30, "extra_body": {"ignore_eos": True}}
        stream = client.completions.create(**fields, stream=True)
        decode[0].signal(signal.SIGSTOP)
        try:
            process.signal(signal.SIGTERM)
            wait_until(lambda: http.get(f"{process.url}/readyz").status_code == 503, "readiness to fail")
            assert http.get(f"{process.url}/healthz").status_code == 200
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                client.completions.create(**fields)
        finally:
            decode[0].signal(signal.SIGCONT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.popen.wait(30) == 0
        assert "Traceback" not in process.log()


def test_an_idle_gateway_does_not_wait_out_its_drain(guarded, folder):
    with socket.create_connection(("127.0.0.1", guarded.settings.port)):
        guarded.signal(signal.SIGINT)
        assert guarded.popen.wait(guarded.settings.drain_seconds / 2) == 0


def test_what_stops_a_start_is_one_line(decode, tmp_path):
    missing = SMOL.model_copy(update={"source": str(tmp_path / "nothing")})
    broken = SMOL.model_copy(update={"chat_template": "{% if %}"})
    cases = [
        (gateway([], decode, port=decode[0].settings.port), 1, "cannot listen on"),
        (gateway([], decode, keys_dir=tmp_path / "nothing"), 1, "cannot read the API keys"),
        (gateway([], [], [missing]), ModelNotFoundError.exit_code, "does not exist"),
        (gateway([], decode, [broken]), UnsupportedModelError.exit_code, "chat template"),
    ]
    for process, code, words in cases:
        with process:
            assert process.popen.wait(60) == code
            assert words in process.log().splitlines()[-1] and "Traceback" not in process.log()
