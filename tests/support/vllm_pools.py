"""Pools with `engine: vllm`, and the cases on which the models and the API server's rules must agree."""

_F16 = {"kvCache": {"format": "f16"}}
_OWN_ENGINE = {
    "kvCache.cold": {"kvCache": {"cold": {"size": "1Gi"}}},
    "weightMemory": {"weightMemory": "1Gi"},
}
_WARM = {"accelerator": "nvidia-h100", "kvCache": {"warm": {"size": "64Gi"}}}
_ADAPTED = {"adapters": [{"name": "sql", "source": "owner/sql"}]}
_EMBEDS = {"model": {"task": "embed"}}
_MISMATCHED = [
    ({"decode": _F16}, "the same kvCache.format"),
    ({"prefill": {"devices": 2}, "decode": {"devices": 3}}, "a multiple of the other's"),
    ({"prefill": {"devices": 2}, "decode": {"nodes": 3}}, "a multiple of the other's"),
    (
        {"prefill": {"nodes": 2}, "decode": {"nodes": 6, "parallelism": {"data": 2}}},
        "a multiple of the other's",
    ),
    ({"prefill": {"vllm": {"blockSize": 64}}, "decode": {"vllm": {"blockSize": 32}}}, "blockSize a multiple"),
    ({"vllm": {"blockSize": 64}, "decode": {"vllm": {"blockSize": 96}}}, "blockSize a multiple"),
    ({"prefill": {"image": "a:v0.32.0"}, "decode": {"image": "a:v0.35.0-cu13"}}, "two versions of vLLM"),
]
REFUSED_AT_ADMISSION = [
    *_MISMATCHED,
    ({"engine": None, "prefill": {"nodes": 2}}, "nodes and parallelism need engine: vllm"),
    ({"engine": None, "decode": {"parallelism": {}}}, "nodes and parallelism need engine: vllm"),
    *(
        ({"decode": {"devices": 4, "nodes": 2, "parallelism": sizes}}, "must equal devices x nodes")
        for sizes in ({"tensor": 4}, {"data": 3}, {"data": 16}, {"tensor": 8, "pipeline": 2})
    ),
    ({"engine": "tercet", "vllm": {}}, "need engine: vllm"),
    ({"engine": None, "prefill": {"vllm": {"args": ["--seed=1"]}}}, "need engine: vllm"),
    ({"engine": None, "decode": {"vllm": {"blockSize": 32}}}, "need engine: vllm"),
    ({"engine": None, "model": {"weights": "fp8"}}, "fp8 needs engine: vllm"),
    ({"engine": None, "model": _ADAPTED}, "adapters need engine: vllm"),
    ({"model": {"adapters": [{"name": "a", "source": "/a", "revision": "v1"}]}}, "a folder has no revisions"),
    (_EMBEDS | {"engine": None}, "task: embed needs engine: vllm"),
    (_EMBEDS | {"prefill": {"replicas": 1}}, "task: embed has no prefill"),
    (_EMBEDS | {"prefill": {"autoscale": {"max": 2}}}, "task: embed has no prefill"),
    (_EMBEDS | {"decode": _WARM}, "task: embed moves no KV"),
    (_EMBEDS | {"vllm": {"transfer": {}}}, "task: embed moves no KV"),
    ({"models": [{"name": name, "source": "a/b"} for name in "ab"]}, "holds one model"),
    (
        {"vllm": {"metricsNamespaces": []}, "networkPolicy": {"enabled": False}},
        "metricsNamespaces has no use",
    ),
    ({"model": {"source": "/models/m", "revision": "v1"}}, "a folder has no revisions"),
    ({"decode": {"topology": {"pack": "rack"}}}, "needs nodes above 1"),
    ({"decode": {"nodes": 2, "topology": {"pack": "rack", "spread": "rack"}}}, "need different labels"),
    ({"profile": "speed"}, "profile: speed needs engine: tercet"),
    ({"kvTransfer": {"format": "int8"}}, "remove kvTransfer.format"),
    ({"model": {"weights": "bf16"}, "prefill": _F16, "decode": _F16}, "must be auto or bf16"),
    *(
        ({role: fields}, f"{role}.{name} needs engine: tercet")
        for role in ("prefill", "decode")
        for name, fields in _OWN_ENGINE.items()
    ),
]
ADMISSION = [
    {},
    _EMBEDS | {"decode": _F16},
    _EMBEDS | {"prefill": {"replicas": 0}},
    {"model": _ADAPTED},
    {"decode": {"nodes": 2, "topology": {"pack": "example.com/rack", "spread": "kubernetes.io/hostname"}}},
    {"prefill": {"devices": 2}, "decode": {"devices": 2, "nodes": 3, "parallelism": {"data": 3}}},
    {"decode": {"devices": 8, "nodes": 2, "parallelism": {"tensor": 8, "data": 2, "expert": True}}},
    {"prefill": _WARM, "decode": _WARM, "gateway": {"tenants": [{"name": "a", "serviceTier": "flex"}]}},
    {"model": {"weights": "fp8"}, "prefill": _F16, "decode": _F16},
    {"model": {"weights": "bf16"}, "prefill": {"devices": 4}, "decode": {"devices": 2}},
    {"vllm": {"blockSize": 64}, "decode": {"vllm": {"blockSize": 256}}},
    {"prefill": {"image": "a:5000/b:v0.32.0"}, "decode": {"image": "c:0.32.0-cu13"}},
    *(spec | {"vllm": spec.get("vllm", {}) | {"checkPair": False}} for spec, _ in _MISMATCHED),
    *(spec | {"prefill": spec.get("prefill", {}) | {"replicas": 0}} for spec, _ in _MISMATCHED),
]


def vllm_manifest(model=None, name="demo", **spec):
    """`model` has more fields for the pool's one model."""
    models = [{"name": "m", "source": "owner/model", **(model or {})}]
    return {
        "apiVersion": "tercet.dev/v1alpha1",
        "kind": "InferencePool",
        "metadata": {"name": name},
        "spec": {"engine": "vllm", "models": models, **spec},
    }
