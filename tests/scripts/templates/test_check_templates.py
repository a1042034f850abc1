"""The script that checks folders of real templates passes a right learner, and fails a wrong one."""

from dataclasses import replace

import pytest

from support.template_kinds import KINDS, template
from templates.verdict import check
from tercet_gateway.text import model
from tercet_gateway.text.formats import ModelFormat
from tercet_gateway.text.learning.written import with_calls_in_text

SOURCE = KINDS["parameters"][0]


async def test_a_template_passes_and_an_unknown_one_is_named():
    verdict, line, faults = await check(SOURCE)
    assert (verdict, faults) == ("passed", []) and "calls xml, reasoning <think>" in line
    assert (await check(template("{{ m.content }}")))[0] == "refused"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda it: with_calls_in_text(ModelFormat()), "got the built-in format"),
        (lambda it: replace(it, tool_calls=replace(it.tool_calls, separators=())), "the grammar refuses"),
        (lambda it: replace(it, thoughts=(it.thoughts[0]._replace(opening="<a>"),)), "parses as"),
    ],
)
async def test_a_wrong_description_fails(monkeypatch, spoil, words):
    learn = model.learn_format
    monkeypatch.setattr(model, "learn_format", lambda *given: spoil(learn(*given)))
    verdict, _, faults = await check(SOURCE)
    assert verdict == "FAILED" and any(words in it for it in faults)
