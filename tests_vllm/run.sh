#!/bin/sh
# Runs this suite in a network namespace that has only loopback, since vLLM binds and probes other addresses.
# Usage: run.sh PYTHON VLLM [pytest's arguments]
set -eu
python=$1
vllm=$(command -v "$2") || { echo "there is no program $2; name one with VLLM=/path/to/vllm" >&2; exit 2; }
shift 2
PYTHONPATH=tests "$python" -c '
import sys
from support.processes import SMOL
from tercet_core.models.files import fetch_model
fetch_model(SMOL, weights=True)
named = " ".join(it for it in sys.argv if it.startswith("tests_vllm/test_"))
for file, source in (
    ("test_images", "HuggingFaceTB/SmolVLM-256M-Instruct"),
    ("test_replicas", "ibm-granite/granite-3.1-1b-a400m-instruct"),
    ("test_embeddings", "sentence-transformers/all-MiniLM-L6-v2"),
):
    if file in named or not named:
        fetch_model(SMOL.model_copy(update={"source": source}), weights=True)' "$@"
HF_HUB_OFFLINE=1 exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \
    "$python" -m pytest -o testpaths=tests_vllm -o pythonpath="tests ." --timeout 900 --vllm="$vllm" "$@"
