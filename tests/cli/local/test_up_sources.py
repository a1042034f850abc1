"""`tercet up` and `tercet validate --models` with a model in a real S3-compatible server."""

import os
import subprocess
import sys

import httpx

from support.checkpoints import write_checkpoint
from support.model_stores import running_s3
from support.up import Up

REQUEST = {"model": "smol", "prompt": [5] * 100, "max_tokens": 16, "temperature": 0, "ignore_eos": True}
COLD = {"kvCache": {"cold": {"size": "64Mi"}}}


def test_each_run_takes_the_weights_that_are_there_and_no_kv_of_the_old_ones(manifest, tmp_path):
    def publish(seed):
        folder = write_checkpoint(tmp_path / f"model-{seed}", seed=seed)
        return bucket.put("tiny", {file.name: file.read_bytes() for file in folder.iterdir()})

    def ask():
        with Up(file, "--state-dir", tmp_path / "state", env=env) as up:
            url = f"{up.wait_ready().url}/v1/completions"
            reply = httpx.post(url, json=REQUEST, trust_env=False, timeout=120).json()
            assert up.stop() == 0
        return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with running_s3(tmp_path) as bucket:
        env = bucket.environment | {"HF_HOME": str(tmp_path / "cache")}
        file = manifest(publish(1), prefill={"replicas": 0}, decode=COLD)
        command = [sys.executable, "-m", "tercet", "validate", "--models", file]
        assert "from s3://models/tiny at " in subprocess.check_output(
            command, env=os.environ | env, text=True
        )
        assert not list(tmp_path.glob("cache/**/*.safetensors"))
        first, _ = ask()
        publish(2)
        second, cached_tokens = ask()
    assert second != first and cached_tokens == 0


def test_a_claim_is_refused_with_what_to_give_instead(manifest):
    with Up(manifest("pvc://models/tiny")) as up:
        assert up.popen.wait(120) == 3 and "outside a cluster, give the folder as source" in up.stderr
