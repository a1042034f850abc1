"""What gateways found in the models' files reaches the status, and stays there while they are silent."""

from tercet_core.resources.status import EngineStatus, ModelStatus
from tercet_core.settings.reports import EngineSupport, GatewayReport, ModelFindings
from tercet_operator.kube.cache import CachedObject
from tercet_operator.status.gateways import GatewayPod
from tercet_operator.status.model_findings import with_findings
from tercet_operator.status.pod_reports import MAX_ANSWER_BYTES

RECORD = ModelStatus(name="m", source="a/b", revision="1")
REFUSAL = {"engine": "tercet", "backend": "fused", "runs": False, "reason": "it has recurrent state"}
UNKNOWN = {"call_format": "unknown", "reasoning": "<think>", "format_problem": "why", "context": 4096}
FOUND = ModelFindings(source="a/b", engines=[EngineSupport(**REFUSAL)], **UNKNOWN)
DESCRIBED = RECORD.model_copy(update=UNKNOWN | {"engines": [EngineStatus(**REFUSAL)]})


def gateway(**models):
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    pod = CachedObject.of({"kind": "Pod", "metadata": {"name": "g"}, "spec": {}, "status": status})
    return GatewayPod(pod, GatewayReport(pool="demo", models=models))


def test_an_unknown_format_shows_with_its_cause_until_it_is_fixed():
    assert with_findings([RECORD], [], [gateway(m=FOUND)]) == [DESCRIBED]
    fixed = FOUND.model_copy(update={"call_format": "json", "format_problem": ""})
    (record,) = with_findings([DESCRIBED], [DESCRIBED], [gateway(m=fixed)])
    assert (record.call_format, record.format_problem) == ("json", None)


def test_findings_outlast_silent_or_older_gateways():
    assert with_findings([RECORD], [DESCRIBED], []) == [DESCRIBED]
    assert with_findings([RECORD], [DESCRIBED], [gateway()]) == [DESCRIBED]


def test_findings_never_pass_to_another_model():
    """A renamed model's record is a copy of another's, and it may have another template."""
    for change in ({"name": "other"}, {"source": "c/d"}):
        copied = DESCRIBED.model_copy(update=change)
        assert with_findings([copied], [DESCRIBED], [gateway(m=FOUND)]) == [RECORD.model_copy(update=change)]


def test_the_largest_report_is_one_that_the_operator_reads():
    long = "x" * 10_000
    engines = [EngineSupport(**REFUSAL | {"reason": long})] * 3
    found = ModelFindings(**UNKNOWN | {"format_problem": long}, source="s" * 200, engines=engines)
    report = GatewayReport(pool="demo", models={f"{number:060}": found for number in range(32)})
    assert len(report.model_dump_json()) < MAX_ANSWER_BYTES
