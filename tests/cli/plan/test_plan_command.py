"""`tercet plan` as it is typed."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from support.processes import SMOL
from tercet.common.arguments import parse_seconds
from tercet.main import main
from tercet.plan.models import load_model
from tercet.plan.presets import PRESETS
from tercet_core.engines.registry import enabled_drivers
from tercet_core.manifest import parse_pool
from tercet_core.resources.accelerator import builtin_accelerators

SRAM = Path(__file__).parents[3] / "deploy/classes/sram-only.yaml"
LARGE = "--model llama-3.1-70b --weights fp8"
SEARCH = f"search {LARGE} --rate 4 --input 2000 --output 200 --requests 300"
MARK = "modelled from vendor figures"


@pytest.fixture
def tercet(capsys, monkeypatch, tmp_path):
    def run(line, code=0):
        monkeypatch.setattr(sys, "argv", ["tercet", *shlex.split(line)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == code, out + err
        return json.loads(out) if "--json" in line else out + err

    monkeypatch.chdir(tmp_path)
    return run


def test_predict_gives_the_same_figures_as_text_and_as_json(tercet):
    line = f"plan predict {LARGE} --accelerator nvidia-h100 --devices 2 --input 8192 --concurrency 64"
    it, text = tercet(f"{line} --json"), tercet(line)
    assert it["batch"] == it["max_batch"] < 64
    assert f"{it['tpot_ms']:.1f} ms" in text and f"{it['ttft_ms']:,.0f} ms" in text
    assert "limited by memory capacity" in text and MARK not in text


def test_a_model_may_be_a_preset_a_folder_or_a_hub_id(tercet, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["deepseek-r1"][1]), "utf-8-sig")
    line = "plan predict --accelerator nvidia-b200 --devices 8 --json --model"
    preset, folder, hub = (tercet(f"{line} {model}") for model in ("DeepSeek-R1", tmp_path, SMOL.source))
    assert (folder["tpot_ms"], folder["weights"]) == (preset["tpot_ms"], "fp8")
    assert hub["memory"]["weight_bytes"] == pytest.approx(269e6, rel=0.01)


@pytest.mark.parametrize(
    "line", [f"predict {LARGE} --devices 16", SEARCH, f"capacity {LARGE} --context 9000 --budget 9"]
)
@pytest.mark.parametrize("name", ["sambanova-sn40l", "sambanova-sn50"])
def test_every_result_for_an_rdu_is_marked(tercet, line, name):
    text = tercet(f"plan {line} --accelerator {name}")
    assert MARK in text
    assert all(MARK in row for row in text.splitlines() if f" {name} " in row and " x " in row)


@pytest.mark.parametrize(
    "line",
    [
        SEARCH,
        f"{SEARCH} --accelerator nvidia-h100 --warm 200Gi --turns 3 --tpot 12ms",
        "search --model deepseek-r1 --rate 1 --requests 200 --accelerator nvidia-b200,nvidia-h100",
        "search --model llama-3.1-8b --rate 1 --requests 200 --cold 1Ti --turns 2 --accelerator nvidia-h200",
        "search --model llama-3.1-8b --cold 1Ti --turns 2 --accelerator nvidia-h100 --rate 5 --tpot 8ms"
        " --requests 600",
    ],
)
def test_the_manifest_is_valid_and_is_the_best_deployable_layout(tercet, tmp_path, line):
    result = tercet(f"plan {line} --out a/b --json")
    assert "is valid" in tercet("validate a/b/pool.yaml")
    spec = yaml.safe_load((tmp_path / "a/b/pool.yaml").read_text())["spec"]
    best = next(it for it in result["layouts"] if it["deployable"])
    for name, role in best["roles"].items():
        in_replica = {"devices": spec[name]["devices"] * spec[name].get("nodes", 1)}
        assert role.items() <= (spec[name] | in_replica).items()
    assert (spec["prefill"]["replicas"] == 0) == (best["kind"] == "one pool")
    assert best["percent_in_slo"] >= 90
    assert (tmp_path / "a/b/frontier.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "a/b/plan.json").read_text()) == result


def test_a_model_larger_than_a_node_gets_a_manifest_with_nodes(tercet, tmp_path):
    line = "--model deepseek-r1 --rate 1 --requests 40 --tpot 80ms --accelerator nvidia-h100"
    best = tercet(f"plan search {line} --out . --json")["layouts"][0]
    assert best["deployable"] and best["roles"]["decode"]["devices"] == 16
    decode = yaml.safe_load((tmp_path / "pool.yaml").read_text())["spec"]["decode"]
    assert (decode["devices"], decode["nodes"]) == (8, 2)
    assert "is valid" in tercet("validate pool.yaml")


def test_a_search_tries_no_size_that_vllm_cannot_divide_the_kv_heads_by(tercet, tmp_path):
    config = PRESETS["llama-3.1-8b"][1] | {"num_attention_heads": 24, "num_key_value_heads": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    line = "plan search --model . --rate 1 --requests 20 --accelerator nvidia-h100 --tpot"
    fast = tercet("plan predict --model . --accelerator nvidia-h100 --devices 4 --engine vllm --json")
    assert "Nothing fits" in tercet(f"{line} {fast['tpot_ms']:.3f}ms", code=1)


def test_predict_takes_groups_replicas_and_a_split(tercet):
    line = "plan predict --model deepseek-r1 --weights fp4 --accelerator nvidia-b200 --devices 8"
    line += " --data-parallel 8 --replicas 2 --concurrency 64"
    together, split = (tercet(f"{line} {rest} --json") for rest in ("", "--prefill-devices 4"))
    assert (together["batch"], together["prefill"], split["tpot_parts_ms"]["prompts"]) == (32, None, 0)
    assert (split["prefill"]["data_parallel"], split["prefill"]["replicas"]) == (4, 1)
    assert split["tpot_ms"] < together["tpot_ms"] and "--link" in split["notes"][0]
    text = tercet(f"{line} --prefill-devices 16 --prefill-replicas 3 --prefill-accelerator sambanova-sn40l")
    assert "on 2 x 8 nvidia-b200 in 8 groups" in text and "Prefill on 3 x 16 sambanova-sn40l" in text
    assert MARK in text


def test_prices_decide_the_order_and_examples_are_labelled(tercet):
    usual, cheap = (
        tercet(f"plan {SEARCH} --json"),
        tercet(f"plan {SEARCH} --price sambanova-sn40l=0.01 --json"),
    )
    priced = [it["dollars_per_hour"] is not None for it in usual["layouts"]]
    assert priced == sorted(priced, reverse=True) and not priced[-1]
    unpriced = [it["devices"] for it in usual["layouts"] if it["dollars_per_hour"] is None]
    assert unpriced == sorted(unpriced)
    assert sum("example" in note for note in usual["notes"]) == 2
    first = usual["layouts"][0]
    assert first["dollars_per_million_tokens"] == pytest.approx(first["dollars_per_hour"] / 3600 / 800 * 1e6)
    first = cheap["layouts"][0]
    assert first["roles"]["decode"]["accelerator"] == "sambanova-sn40l" and "vendor" in first["obstacle"]
    assert cheap["best_deployable"] > 0


def test_the_verdict_follows_the_traffic_and_the_link(tercet):
    line = f"plan search {LARGE} --accelerator nvidia-h100 --rate 20 --input 8000 --output 200 --requests 600"
    assert "Splitting wins: the cheapest single pool costs" in tercet(f"{line} --tpot 15ms")
    assert "Not splitting wins: no split" in tercet(f"{line} --tpot 15ms --link 1Gbit/s")


def test_when_nothing_fits_it_says_what_could_be_had(tercet, tmp_path):
    (tmp_path / "pool.yaml").write_text("mine")
    text = tercet(f"plan {SEARCH} --tpot 0.5ms --out .", code=1)
    assert "Nothing fits" in text and "nvidia-b200, unloaded: TTFT" in text
    assert "is not from this search" in text and (tmp_path / "pool.yaml").read_text() == "mine"
    assert "needs 9 nvidia-h100" in tercet("plan search --model deepseek-r1 --rate 1 --max-devices 2", code=1)


def test_a_search_replaces_its_own_manifest_and_keeps_any_other(tercet, tmp_path):
    manifest = tmp_path / "pool.yaml"
    line = "plan search --model llama-3.1-8b --requests 50 --accelerator nvidia-h100 --out . --rate 1"
    manifest.write_bytes(b"\xffmine")
    assert "kept as pool.yaml.1" in tercet(line)
    assert "kept as" not in tercet(f"{line} --ttft 3s") and "3s" in manifest.read_text()
    manifest.write_text(edited := manifest.read_text() + "  modelCache: {claimName: models}\n")
    assert "kept as pool.yaml.2" in tercet(line)
    kept = [it.read_bytes() for it in sorted(tmp_path.glob("pool.yaml.*"))]
    assert kept == [b"\xffmine", edited.encode()]


@pytest.mark.parametrize(
    ("fields", "saves"),
    [
        ({"sliding_window": 1024}, True),
        ({"sliding_window": 1024, "sliding_window_pattern": 2}, True),
        ({"sliding_window": 1024, "use_sliding_window": False}, False),
        ({"sliding_window": None}, False),
    ],
)
def test_a_window_changes_every_kind_of_plan(tercet, tmp_path, fields, saves):
    def plans(changes):
        config = PRESETS["llama-3.1-8b"][1] | {"model_type": "mistral"} | changes
        (tmp_path / "config.json").write_text(json.dumps(config))
        commands = ("predict", "capacity --context 9000 --devices 1", "search --rate 9 --requests 40")
        return [tercet(f"plan {it} --model . --accelerator nvidia-h100 --json") for it in commands]

    assert [new != old for new, old in zip(plans(fields), plans({}), strict=True)] == [saves] * 3


def test_a_class_of_ones_own_goes_into_the_manifest(tercet, tmp_path):
    own = yaml.safe_load(SRAM.read_text())
    own["spec"]["scheduling"] |= {"resourceName": "example.com/lpu", "images": {"vllm": "example.com/vllm:1"}}
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(own))
    line = "plan search --model llama-3.1-8b --rate 1 --requests 100 --accelerator groq-lp30 --out ."
    assert "can deploy none" in tercet(f"{line} --classes {SRAM}")
    assert "can deploy: 1 x 3" in tercet(f"{line} --classes own.yaml")
    assert "is valid" in tercet("validate pool.yaml")


def test_capacity_keeps_to_the_budget_and_compares_a_device_with_only_sram(tercet):
    rows = tercet(f"plan capacity {LARGE} --context 32000 --budget 50 --classes {SRAM} --json")["capacities"]
    assert all((it["dollars_per_hour"] or 0) <= 50 for it in rows)
    tiers = {
        name: [it["tiers"] for it in rows if it["accelerator"] == name]
        for name in ("nvidia-h100", "groq-lp30")
    }
    assert tiers == {"nvidia-h100": ["hot", "hot+warm", "hot+warm+cold"], "groq-lp30": ["hot"]}


def test_a_trace_in_seconds_with_small_blocks_is_planned_as_such_and_says_so(tercet, tmp_path):
    rows = [
        {
            "timestamp": n / 2,
            "input_length": 800,
            "output_length": 9,
            "hash_ids": [1, 2, *range(50 * n + 50, 50 * n + 98)],
        }
        for n in range(60)
    ]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
    line = f"plan search {LARGE} --trace t --accelerator nvidia-h200 --json"
    result, told = tercet(line), tercet(f"{line} --time-unit s --block-tokens 32")
    assert result["traffic"]["rate"] == told["traffic"]["rate"] == pytest.approx(2)
    hits = [it["layouts"][0]["prefix_hits"]["hot"] for it in (result, told)]
    assert hits == pytest.approx([0.04, 0.08], abs=0.005)
    assert "timestamps in seconds and blocks of 16 tokens" in result["notes"][0]
    assert ["--time-unit" in str(it["notes"]) for it in (result, told)] == [True, False]


def test_a_traces_prefixes_are_hits_and_its_rate_can_be_set(tercet, tmp_path):
    rows = [
        {"timestamp": 500 * n, "input_length": 2048, "output_length": 9, "hash_ids": [1, 2, 3, 9 + n]}
        for n in range(99)
    ]
    (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
    result = tercet(f"plan search {LARGE} --trace t --rate 5 --accelerator nvidia-h200 --json")
    assert result["traffic"]["rate"] == pytest.approx(5)
    assert result["layouts"][0]["prefix_hits"]["hot"] == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("predict --model llama-3.1-70b --accelerator nvidia-h100", 5, "it needs 2 devices"),
        ("predict --model deepseek-r1 --accelerator nvidia-h100 --devices 8", 5, "9 devices, or 16"),
        (f"predict {LARGE} --accelerator h100", 2, "there is no class 'h100'; use cpu"),
        (f"predict {LARGE} --accelerator nvidia-b200 --data-parallel 2", 2, "does not divide --devices 1"),
        (f"predict {LARGE} --accelerator nvidia-b200 --prefill-replicas 2", 2, "needs --prefill-devices"),
        (
            "predict --model glm-5 --accelerator nvidia-b200 --devices 16 --prefill-devices 8",
            5,
            "for prefill",
        ),
        (f"predict {LARGE} --accelerator cpu", 2, "the class cpu lacks"),
        (f"predict {LARGE} --accelerator nvidia-b200 --input 200000", 2, "more than the context"),
        ("predict --model ./nowhere --accelerator nvidia-b200", 3, "The presets are llama-3.1-8b"),
        (f"search {LARGE} --rate 5 --turns 100", 2, "and deploy 54 times that"),
        (f"search {LARGE}", 2, "give --trace FILE, or --rate"),
        (f"search {LARGE} --rate 1 --time-unit s", 2, "need --trace"),
        (f"search {LARGE} --trace nowhere", 2, "cannot read nowhere"),
        (f"search {LARGE} --trace x --input 5", 2, "cannot go with --trace"),
        (f"search {LARGE} --rate nan", 2, "--rate: 'nan' is not a number"),
        (f"{SEARCH} --tpot 20", 2, "--tpot: '20' is not a time"),
        (f"{SEARCH} --link 400", 2, "--link: '400' is not a speed"),
        (f"{SEARCH} --warm 1GB", 2, "--warm: '1GB' is not a size"),
        (f"{SEARCH} --price 3", 2, "like nvidia-h100=2.5"),
        (f"{SEARCH} --price h100=3", 2, "--price: there is no class"),
        (f"{SEARCH} --out {SRAM}", 2, "--out: cannot write"),
        (f"{SEARCH} --classes nowhere", 2, "cannot read nowhere"),
        (f"capacity {LARGE} --context 9000", 2, "give --budget"),
        (f"capacity {LARGE} --context 100 --devices 8", 2, "--context must be at least"),
        (f"capacity {LARGE} --context 9000 --budget 1 --accelerator nvidia-h100", 5, "devices for one agent"),
    ],
)
def test_mistakes_are_named(tercet, line, code, words):
    assert words in tercet(f"plan {line}", code)


def test_the_manuals_predictions_are_the_planners(tercet):
    page = Path(__file__).parents[3] / "docs/deploy/planning.md"
    claims = re.findall(r"\| ([\d,]+)[^|]*\| `(--model.*)` \|", page.read_text())
    assert len(claims) == 4
    for figure, options in claims:
        it = tercet(f"plan predict {options} --json")
        assert (
            figure
            == f"{it['tokens_per_second' if it['concurrency'] > 1 else 'tokens_per_second_per_user']:,.0f}"
        )


@pytest.mark.parametrize("name", ["deepseek", "gpt-oss", "llama-70b", "gpu-to-rdu"])
def test_an_example_has_the_layout_that_its_command_sizes_and_meets_its_slo(tercet, name):
    text = (SRAM.parents[1] / f"examples/vllm-{name}.yaml").read_text()
    it = tercet(f"{re.search('#   tercet (plan .*)', text)[1]} --json")
    pool = parse_pool(yaml.safe_load(text))
    assert it["batch"] < it["max_batch"] and bool(it["prefill"]) == (pool.spec.prefill.replicas != 0)
    for driver in enabled_drivers(pool, builtin_accelerators()):
        role, planned = driver.group.spec, it["prefill"] if driver.group.role == "prefill" else it
        data = role.parallelism.data if role.parallelism else 1
        stated = role.accelerator, role.devices * role.nodes, data, role.replicas or 1
        assert stated == tuple(map(planned.get, ("accelerator", "devices", "data_parallel", "replicas")))
        driver.validate_config(load_model(it["model"]).config)
    for figure, limit in yaml.safe_load(text)["spec"].get("slo", {}).items():
        assert it[f"{figure}_ms"] / 1000 < parse_seconds(figure, limit)


def test_cost_grows_in_step_with_a_steady_load_and_a_burst_is_called_one(tercet):
    line = "plan search --model llama-3.1-8b --accelerator nvidia-h100 --output 512 --json --rate"
    small, large, burst = (tercet(f"{line} {rest}") for rest in ("60", "300", "300 --requests 500"))
    cost = [it["layouts"][0]["dollars_per_million_tokens"] for it in (small, large)]
    assert cost[1] == pytest.approx(cost[0], rel=0.3)
    assert ["burst" in str(it["notes"]) for it in (small, large, burst)] == [False, False, True]


def test_neither_the_order_of_rows_nor_one_outlier_changes_the_plan(tercet, tmp_path):
    def plan(rows):
        (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
        line = "plan search --model llama-3.1-70b --accelerator nvidia-h100 --tpot 50ms --requests 50"
        return tercet(f"{line} --trace t --json")

    rows = [{"timestamp": 9000 * n, "input_length": 100 + n % 9, "output_length": 9} for n in range(99)]
    usual, giant = plan(rows), plan([rows[0] | {"input_length": 120_000}, *rows[1:]])
    assert plan(sorted(rows, key=lambda it: it["input_length"])) == usual
    assert giant["layouts"][0]["layout"] == usual["layouts"][0]["layout"]
    assert "no room for 1 of the requests" in str(giant["notes"])
