"""Each alert fires when it should."""

import re
import subprocess
from pathlib import Path

import yaml

from support.prometheus import require
from tercet_core.runtime.metrics.gateway import SERVER_ERRORS

ROOT = Path(__file__).parents[3]
CASES = Path(__file__).with_name("alerts.test.yaml")
RULES = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yaml").read_text())
NAMES = [rule["alert"] for group in RULES["groups"] for rule in group["rules"]]


def test_the_cases_pass_in_promtool():
    subprocess.run([require("promtool"), "test", "rules", CASES], check=True)


def test_each_alert_has_a_case_that_fires_and_one_that_does_not():
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(name, fires) for name in NAMES for fires in (True, False)}


def test_every_5xx_code_of_the_gateway_counts_as_a_failure():
    source = "".join(path.read_text() for path in ROOT.glob("gateway/**/*.py"))
    assert set(re.findall(r'RequestError\(\s*5\d\d,\s*"(\w+)"', source)) == set(SERVER_ERRORS)
