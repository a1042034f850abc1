"""What `tercet up` keeps on disk: where, that it outlives a run, and that a stop leaves time to write it."""

import signal
import time

import httpx
import pytest

from support.up import Up
from tercet.local.state import prepare_state_dir
from tercet_core.errors import TercetError
from tercet_core.manifest import parse_pool

COLD = {"kvCache": {"cold": {"size": "64Mi", "claimName": "only-on-a-cluster"}}}
REQUEST = {"model": "smol", "prompt": list(range(100, 200)), "max_tokens": 4, "temperature": 0}


def ask(up):
    reply = httpx.post(f"{up.url}/v1/completions", json=REQUEST, trust_env=False, timeout=120).json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def pool(**spec):
    return parse_pool(
        {"metadata": {"name": "p"}, "spec": {"models": [{"name": "m", "source": "a/b"}], **spec}}
    )


def test_a_slow_flush_is_waited_for_the_next_run_finds_it_and_a_second_ctrl_c_does_not_wait(
    manifest, smol_folder, tmp_path
):
    file, state = manifest(smol_folder, prefill={"replicas": 0}, decode=COLD), tmp_path / "tercet/test"

    def stop_with_a_frozen_worker():
        (decode,) = up.children("decode")
        decode.suspend()
        up.popen.send_signal(signal.SIGINT)
        up.wait_for(lambda: "saving KV pages" in up.stderr, "the gateway to stop")
        return decode

    with Up(file, env={"XDG_STATE_HOME": tmp_path}) as up:
        text, cached = ask(up.wait_ready())
        assert cached == 0
        assert f"cold KV in {state}/kv/decode" in up.stdout
        decode = stop_with_a_frozen_worker()
        time.sleep(2.5)  # Longer than a worker with nothing to save is given.
        decode.resume()
        assert up.popen.wait(60) == 0

    with Up(file, "--state-dir", "tercet/test", cwd=tmp_path) as up:
        assert ask(up.wait_ready()) == (text, 96)
        stop_with_a_frozen_worker()
        time.sleep(1.1)  # Any sooner, a signal is taken for an echo of the first.
        up.popen.send_signal(signal.SIGINT)
        assert up.popen.wait(15) == 0
        assert not up.survivors()


@pytest.mark.parametrize("variable", ["", "relative"])
def test_the_usual_folder_is_under_the_home_and_is_made_only_if_it_is_used(monkeypatch, tmp_path, variable):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", variable)
    state = prepare_state_dir(pool(prefill=COLD | {"replicas": 0}), None)
    assert (state, list(tmp_path.iterdir())) == (tmp_path / ".local/state/tercet/p", [])
    prepare_state_dir(pool(prefill=COLD, decode={"weightMemory": "1Gi"}), None)
    assert {str(it.relative_to(state)) for it in state.rglob("*")} == {"kv", "kv/prefill", "weights"}


def test_with_no_home_only_a_pool_that_needs_a_folder_is_refused(monkeypatch):
    monkeypatch.setenv("HOME", "nowhere")
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    prepare_state_dir(pool(), None)
    with pytest.raises(TercetError, match=r"no home folder .* --state-dir"):
        prepare_state_dir(pool(decode=COLD), None)


@pytest.mark.parametrize("file", ["state", "state/kv", "state/kv/decode", "state/weights"])
def test_a_file_in_the_way_is_named(tmp_path, file):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("kept")
    with pytest.raises(
        TercetError, match=f"{file}.*(?i:not a (folder|directory)); choose another --state-dir"
    ):
        prepare_state_dir(pool(decode=COLD | {"weightMemory": "1Gi"}), tmp_path / "state")
    assert (tmp_path / file).read_text() == "kept"
