#!/bin/sh
# Runs this suite in a network namespace that has only loopback, since vLLM binds and probes other addresses.
# Usage: run.sh PYTHON VLLM [pytest's arguments]
set -eu
python=$1
vllm=$(command -v "$2") || { echo "there is no program $2; name one with VLLM=/path/to/vllm" >&2; exit 2; }
shift 2
PYTHONPATH=tests "$python" -c '
from support.processes import SMOL
from tercet_core.models.files import fetch_model
fetch_model(SMOL, weights=True)
for source in (
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
):
    fetch_model(SMOL.model_copy(update={"source": source}), weights=True)'
HF_HUB_OFFLINE=1 exec unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' - \
    "$python" -m pytest -o testpaths=tests_vllm -o pythonpath="tests ." --timeout 900 --vllm="$vllm" "$@"
