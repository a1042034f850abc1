#!/usr/bin/env bash
# Runs e2e/ on a new kind cluster, and deletes the cluster. Arguments go to pytest.
# If VLLM names the program of a CPU vLLM, the tests on vLLM run too.
set -euo pipefail

for program in docker kind kubectl helm; do
    command -v "$program" >/dev/null || { echo "error: $program is not installed" >&2; exit 1; }
done
cd "$(dirname "$0")/.."
name=tercet-e2e-$$
image=tercet:e2e

models=$(e2e/fetch-model ${VLLM:+--vllm})
# With Docker's containerd store, `kind load` can fail on an image that has attestations.
BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build -t "$image" -f deploy/Dockerfile .
git archive "$(<e2e/released)" | BUILDX_NO_DEFAULT_ATTESTATIONS=1 docker build -t tercet:released -f deploy/Dockerfile -
if [[ ${VLLM:-} ]]; then BUILDX_NO_DEFAULT_ATTESTATIONS=1 .ci/build-vllm docker "$VLLM" vllm:e2e; fi

# A kubeconfig of its own leaves your current context alone.
scratch=$(mktemp -d)
export KUBECONFIG=$scratch/kubeconfig
trap 'kind delete cluster --name "$name"; rm -rf "$scratch"' EXIT
kind create cluster --name "$name" --wait 3m --config - <<YAML
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    extraMounts:
      - {hostPath: "$models", containerPath: /models, readOnly: true}
YAML
kind load docker-image --name "$name" "$image" tercet:released ${VLLM:+vllm:e2e}
.venv/bin/pytest e2e --image "$image" --released-image tercet:released --model-cache /models \
    ${VLLM:+--vllm-image vllm:e2e} "$@"
