"""From a manifest to `vllm serve`, and the pairs that are refused."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.vllm_pools import ADMISSION, REFUSED_AT_ADMISSION, vllm_manifest
from tercet_core.engines.driver import ModelFacts, WorkerPlacement
from tercet_core.engines.registry import drivers_for
from tercet_core.engines.vllm.arguments import read_arguments
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.errors import ManifestError
from tercet_core.manifest import parse_pool
from tercet_core.models.sizing import ModelSize
from tercet_core.resources.accelerator import builtin_accelerators

H100 = {"accelerator": "nvidia-h100"}
B200 = {"accelerator": "nvidia-b200"}
SIZE = ModelSize(weight_bytes=1, kv_bytes_per_token=2**17, max_context=2**17)
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def driver(role, **spec):
    pool = parse_pool(vllm_manifest(**spec))
    return next(it for it in drivers_for(pool, builtin_accelerators()) if it.group.role == role)


def command(role="decode", size=None, folder=None, **spec):
    vllm = driver(role, **spec)
    vllm.validate([size])
    return vllm.command(
        WorkerPlacement("0.0.0.0", 8000, model_facts=ModelFacts([folder] if folder else [])), [size]
    )


def options(role="decode", **spec):
    return read_arguments(command(role, **spec).args)


def identity(role="decode", **spec):
    return VllmIdentity.from_name(command(role, **spec).args[4])


def check(**spec):
    driver("decode", **spec).validate_handoff()


def args(*items):
    return {"vllm": {"args": list(items)}}


def extra(**keys):
    return {"vllm": {"transfer": {"kv_connector_extra_config": keys}}}


def test_every_field_reaches_the_server():
    role = H100 | {"devices": 4, "threads": 3, "kvCache": {"hot": {"size": "8Gi"}, "format": "f16"}}
    model = {"revision": "v1.0", "maxContext": 4096, "weights": "fp8"}
    spec = {"model": model, "prefill": role, "decode": role, "drainTimeout": "1m30s"}
    assert command(**spec).args[:4] == ("serve", "owner/model", "--served-model-name", "m")
    assert (
        options(**spec).items()
        >= {
            "--revision": "v1.0",
            "--max-model-len": 4096,
            "--quantization": "fp8",
            "--dtype": "float16",
            "--tensor-parallel-size": 4,
            "--kv-cache-memory-bytes": 2 * 2**30,
            "--shutdown-timeout": 90,
            "--scheduling-policy": "priority",
            "--enable-prompt-tokens-details": True,
        }.items()
    )
    assert command(**spec).env.items() >= {"OMP_NUM_THREADS": "3", "VLLM_NO_USAGE_STATS": "1"}.items()
    assert "--trust-remote-code" not in options(**spec)
    assert options(model={"weights": "bf16"})["--dtype"] == "bfloat16"


def test_a_folder_stands_for_source_and_revision_but_not_in_the_identity():
    spec = {"model": {"revision": "abc"}, "folder": "/models/x"}
    assert command(**spec).args[1] == "/models/x"
    assert "--revision" not in options(**spec)
    assert (identity(**spec).source, identity(**spec).revision) == ("owner/model", "abc")


def test_a_source_is_never_read_as_an_option():
    assert command(model={"source": "--trust-remote-code"}).args[1] == "./--trust-remote-code"


def test_kv_fills_a_gpu_but_not_a_machine():
    assert "--kv-cache-memory-bytes" not in options(prefill=H100, decode=H100)
    assert options(size=SIZE, model={"maxContext": 8192})["--kv-cache-memory-bytes"] == 2 * 2**30
    assert options()["--kv-cache-memory-bytes"] == 4 * 2**30


@pytest.mark.parametrize(
    ("role", "disabled"),
    [
        (args("--enforce-eager"), True),
        (args("--enforce_eag", "--seed=1"), True),
        (args("--enforce-eager", "--no-enforce-eager"), False),
        ({}, False),
        (H100 | args("--enforce-eager"), False),
    ],
)
def test_a_server_that_skips_its_warm_up_compiles_nothing_in_a_request(role, disabled):
    assert command(decode=role).env.get("TORCH_COMPILE_DISABLE") == ("1" if disabled else None)


@pytest.mark.parametrize(
    "more", ["-dp=2", "--data-parallel-size=2", "-pp=2", "--pipeline_parallel_size=2", "-pcp=2"]
)
def test_a_server_needs_a_gpu_for_each_rank(more):
    role = H100 | {"devices": 4}
    with pytest.raises(ManifestError, match=r"^spec.decode.devices: is 4, but .*=2 takes 8 GPUs"):
        check(prefill=role, decode=role | args(more))
    check(prefill=role | args(more, "-tp=2"), decode=role)
    check(prefill=H100 | {"replicas": 0}, decode=role, **args(more, "-tp=2"))


def test_a_role_overrides_the_pool():
    pool = {"args": ["--seed", "1"], "blockSize": 32, **extra(backends=["UCX"], num_threads=2)["vllm"]}
    own = {"args": ["--seed=2"], "blockSize": 64, **extra(num_threads=8)["vllm"]}
    prefill, decode = (options(role, vllm=pool, decode={"vllm": own}) for role in ("prefill", "decode"))
    assert [(it["--seed"], it["--block-size"]) for it in (prefill, decode)] == [(1, 32), (2, 64)]
    assert prefill["--kv-transfer-config"]["kv_role"] == "kv_producer"
    assert decode["--kv-transfer-config"] == {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_consumer",
        "kv_buffer_device": "cpu",
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"backends": ["UCX"], "num_threads": 8},
    }


def warm(size="1Gi"):
    return H100 | {"kvCache": {"warm": {"size": size}}}


def test_the_warm_tier_is_offloading_behind_the_handoffs_own_connector():
    own = {"vllm": {"transfer": {"kv_load_failure_policy": "recompute"}}}
    plain, both = (options(decode=role | own)["--kv-transfer-config"] for role in (H100, warm()))
    handoff, offloading = both.pop("kv_connector_extra_config")["connectors"]
    assert both == plain | {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    assert (handoff, offloading["kv_connector"]) == (plain, "OffloadingConnector")
    assert offloading["kv_connector_extra_config"]["cpu_bytes_to_use"] == 2**30


@pytest.mark.parametrize(("more", "engines"), [(["-tp=4"], 1), (["-tp=2", "-dp=2"], 2)])
def test_a_servers_engines_share_its_warm_tier(more, engines):
    config = options(decode=warm() | {"devices": 4} | args(*more))["--kv-transfer-config"]
    offloading = config["kv_connector_extra_config"]["connectors"][1]
    assert offloading["kv_connector_extra_config"]["cpu_bytes_to_use"] == 2**30 // engines


@pytest.mark.parametrize(
    ("more", "tokens"), [([], 2**13), (["--kv-cache-dtype=fp8"], 2**14), (["--dtype=float32"], 2**12)]
)
def test_gateways_are_told_what_the_warm_tier_holds(more, tokens):
    assert identity(decode=warm() | args(*more), size=SIZE).warm_tokens == tokens


@pytest.mark.parametrize(("hardware", "connector"), [({}, False), (H100, True)])
def test_a_decode_server_from_before_prefill_was_on_pairs_only_if_it_has_a_connector(hardware, connector):
    off = {"prefill": hardware | {"replicas": 0}, "decode": hardware}
    assert ("--kv-transfer-config" in options(**off)) == connector
    assert (
        identity(**off).pairing == identity("prefill", prefill=hardware, decode=hardware).pairing
    ) == connector


def test_a_warm_tier_changes_no_pairing():
    check(prefill=warm(), decode=H100)
    assert (
        identity("prefill", prefill=warm(), decode=H100).pairing
        == identity(prefill=H100, decode=H100).pairing
    )


@pytest.mark.parametrize(
    ("role", "words"),
    [
        (warm() | {"accelerator": "cpu"}, "kvCache.warm: vLLM offloads KV only from"),
        (warm() | {"accelerator": "sambanova-sn40l"}, "not on sambanova-sn40l"),
        (warm() | {"vllm": {"transfer": {"kv_connector": "MultiConnector"}}}, "remove one of them"),
        (warm("8191Ki"), "kvCache.warm.size: holds no KV block; set it to 8192Ki or more"),
        (warm() | {"resources": {"limits": {"memory": "3071Mi"}}}, "set it to 3072Mi or more"),
    ],
)
def test_a_warm_tier_that_cannot_work_is_refused_unless_the_role_has_no_pods(role, words):
    with pytest.raises(ManifestError, match=f"^spec.prefill.*{re.escape(words)}"):
        command("prefill", SIZE, prefill=role)
    command("prefill", SIZE, prefill=role | {"replicas": 0})


def test_the_least_sizes_that_a_refusal_names_are_accepted():
    assert identity(decode=warm("8192Ki"), size=SIZE).warm_tokens == 64
    command(decode=warm() | {"resources": {"limits": {"memory": "3072Mi"}}})


def test_old_servers_are_paired_with_new_ones_only_if_that_can_work():
    first = identity()
    assert identity(decode={"replicas": 3, **args("--max-num-seqs=4")}) == first
    edits = [
        {"model": {"revision": "abc"}},
        {"model": {"weights": "fp8"}},
        {"vllm": {"image": "vllm:v0.1.0"}},
        {"vllm": {"blockSize": 64}},
        args("--kv-cache-dtype=fp8"),
        {"vllm": {"checkPair": False}, "decode": {"image": "vllm:v0.1.0"}},
    ]
    for edit in edits:
        assert identity("prefill", **edit) == identity("decode", **edit) != first


@pytest.mark.parametrize(("spec", "words"), REFUSED_AT_ADMISSION)
def test_what_the_api_server_refuses_is_refused_here(spec, words):
    with pytest.raises(ManifestError, match=re.escape(words)):
        parse_pool(vllm_manifest(**spec))


@pytest.mark.parametrize("spec", ADMISSION)
def test_what_the_api_server_admits_is_admitted_here(spec):
    check(**spec)


@pytest.mark.parametrize(
    ("prefill", "decode", "words"),
    [
        ({}, {"image": "vllm:v0.1.0"}, "and 0.1.0 for decode"),
        ({"image": "host:5000/vllm"}, {"image": "vllm:nightly"}, "latest for prefill and nightly for"),
        ({}, {"podTemplate": {"spec": {"containers": [{"name": "decode", "image": "a:1.2.3"}]}}}, "1.2.3"),
        (H100, {}, "backend is nvidia.com's default for prefill and CPU's default for decode"),
        (H100, B200, "nvidia.com's default for prefill and Blackwell's default for decode"),
        ({}, args("-ac", '{"backend": "triton_attn"}'), "TRITON_ATTN for decode"),
        ({}, args("--kv-cache-dtype", "fp8"), "--kv-cache-dtype is auto for prefill and fp8 for decode"),
        ({}, args("--kv_cache_dtype=fp8"), "--kv-cache-dtype is"),
        ({}, args("--kv-cache-d=fp8"), "--kv-cache-dtype is"),
        (args("--dtype=half"), {}, "--dtype is float16 for prefill"),
        ({}, args("-q", "awq"), "--quantization is unset for prefill and awq"),
        ({}, args("--speculative-config.method=eagle3"), "the draft model"),
        ({}, args("--spec-method=mtp"), "the draft model"),
        (args("--spec-model", "some/eagle-head"), {}, "the draft model"),
        ({}, args("--disable-hybrid-kv-cache-manager"), "is false for prefill and true"),
        ({}, extra(transfer_mode="push"), "transfer_mode is pull for prefill and push"),
        (extra(bidirectional_kv_xfer=True), {}, "bidirectional_kv_xfer"),
        (args("--block-size=64"), args("--block-size", "32"), "32, is not a multiple of prefill's, 64"),
        (args("--block-size=64"), {}, "only one role sets its block size"),
        (args("-tp", "2"), args("-tp=3"), "size 3 is not a multiple of 2"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_unless_the_pool_opts_out(prefill, decode, words):
    with pytest.raises(ManifestError, match=f"^spec.decode: .*{re.escape(words)}.*checkPair"):
        check(prefill=prefill, decode=decode)
    check(prefill=prefill, decode=decode, vllm={"checkPair": False})
    check(prefill=prefill | {"replicas": 0}, decode=decode)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (args("--dtype=half"), args("--dtype=float16")),
        ({}, args("--kv-cache-dtype=fp8", "--kv-cache-dtype=auto")),
        ({}, args("--speculative-config", '{"method": "ngram"}')),
        ({}, {"image": "vllm@sha256:" + "0" * 64}),
        (H100, {"accelerator": "nvidia-h200", "devices": 2}),
        (H100 | args("--attention-backend=FLASHINFER"), B200 | args("-ac.backend=flashinfer")),
    ],
)
def test_roles_may_differ_where_vllm_allows_it(prefill, decode):
    assert identity("prefill", prefill=prefill, decode=decode) == identity(prefill=prefill, decode=decode)
    check(prefill=prefill, decode=decode)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (args("--seed=1", "--model=other"), "args[1]: --model cannot be given here; use models[0].source"),
        (args("--max_model_len", "9"), "use models[0].maxContext"),
        (args("--kv-transfer-config.kv_role=kv_both"), "use vllm.transfer"),
        (args("--served-model=x"), "use models[0].name"),
        (args("--config", "file.yaml"), "so that they can be checked"),
        (args("--scheduling_policy", "fcfs"), "flex requests need"),
        (args("--kv-offloading-size=8"), "use kvCache.warm.size"),
        (args("--port=1"), "could not reach"),
        (args("--grpc"), "could not reach"),
        (args("--max-num-queued-reqs=8"), "use gateway.queue"),
        (args("--max-num-queued-tokens", "8"), "use gateway.queue"),
        (args("--disable-log-stats"), "routing and autoscaling"),
        (args("-dp", "all"), "needs a whole number"),
        (args("other/model"), "args[0]: 'other/model' follows no option"),
        (args("--seed 1"), "as two items"),
        (args("--block-size"), "needs a whole number"),
        (args("-tp=0"), "needs a whole number"),
        (
            {"podTemplate": {"spec": {"containers": [{"name": "decode", "args": []}]}}},
            "spec.decode.vllm.args",
        ),
        ({"vllm": {"transfer": {"engine_id": "a"}}}, "transfer.engine_id: cannot be given"),
        ({"vllm": {"transfer": {"kvBufferDevice": "cpu"}}}, "write it like kv_buffer_device"),
        ({"vllm": {"transfer": {"kv_connector_extra_config": "a"}}}, "must be a section"),
        (extra(a=float("nan")), "JSON cannot hold"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name_whatever_the_pool_opts_out_of(given, words):
    with pytest.raises(ManifestError, match=f"^spec.decode.*{re.escape(words)}"):
        check(decode=given, vllm={"checkPair": False})


_NAMES = ["--dtype", "-tp", "--block-size", "-sc", "--attention-config", "-ac.backend", "--no-", "--", "-q.a"]
_VALUES = ["2", "-1", "{}", "[]", "null", "true", '{"a": {"b": 1}}', "1e999", "", "[" * 2000]
_WORDS = st.sampled_from(_NAMES + _VALUES) | st.builds(
    "{}={}".format, *map(st.sampled_from, (_NAMES, _VALUES))
)


@seeded
@given(st.lists(_WORDS | st.sampled_from(["-tp.a=2", "--block-size.a=2", "--no-block-size"]), max_size=5))
def test_any_arguments_are_passed_on_as_they_are_or_refused_in_words(items):
    try:
        check(decode=args(*items))
    except ManifestError as error:
        message = str(error)
    else:
        message = "spec.decode"
        passed = command(decode=args(*items)).args
        assert list(passed[len(passed) - len(items) :]) == items
    assert message.startswith("spec.decode")


@seeded
@given(st.text())
def test_text_in_transfer_settings_stays_text(text):
    (config,) = (it for it in command(**extra(note=text)).args if it.startswith("--kv-transfer-config="))
    assert json.loads(config.partition("=")[2])["kv_connector_extra_config"] == {"note": text}


def identity_with(role, *, images, **spec):
    placement = WorkerPlacement("0.0.0.0", 8000, model_facts=ModelFacts(images=images))
    given = driver(role, **spec).command(placement, [None]).args
    identity = VllmIdentity.from_name(given[4])
    assert identity.images == ("--enable-scale-out" in given)
    return identity


@pytest.mark.parametrize(
    ("spec", "takes_images"),
    [
        ({}, True),
        (args("--limit-mm-per-prompt.video=0", "--mm-processor-kwargs.max_pixels=9"), True),
        ({"prefill": {"replicas": 0}, "decode": args("--mm-processor-kwargs.max_pixels=9")}, True),
        (args("--limit-mm-per-prompt.image=0"), False),
        ({"vllm": {"image": "a:v0.20.0"}}, False),
        *(
            ({role: args(option)}, False)
            for role in ("prefill", "decode")
            for option in (
                "--language-model-only",
                "--mm-processor-kwargs.x=9",
                "--media-io-kwargs.image.x=9",
            )
        ),
    ],
)
def test_a_pair_takes_images_only_if_both_roles_can_and_is_still_a_pair_for_text(spec, takes_images):
    check(**spec)
    for found in (False, True):
        prefill, decode = (identity_with(role, images=found, **spec) for role in ("prefill", "decode"))
        assert prefill == decode and decode.images == (found and takes_images)


@pytest.mark.parametrize("option", ["--mm-processor-kwargs.max_pixels=9", "--media-io-kwargs.image.x=9"])
@pytest.mark.parametrize("images", [False, True])
def test_the_settings_for_images_change_the_pairing_only_of_servers_that_take_images(option, images):
    plain, changed = (identity_with("decode", images=images, **spec) for spec in ({}, args(option)))
    assert (plain.pairing != changed.pairing) == images
