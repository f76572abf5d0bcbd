import ast
import asyncio
from pathlib import Path

import pytest

from chaos.run import Options
from chaos.steps import checker
from chaos.steps.checker import Mail
from chaos.steps.run import run


def breaches(result):
    found = checker.check(result.evidence)
    return {name: found[name] for name in checker.BREACHES if found[name]}


@pytest.mark.parametrize(("store", "faults"), [("redis", 10), ("postgres", 4)])
def test_checkouts_finish_under_faults_with_no_operator(tmp_path, store, faults):
    options = Options(steps=True, store=store, operations=200, faults=faults, workers=2, clients=20)
    result = asyncio.run(run(options, tmp_path))
    assert breaches(result) == {}
    assert len(result.faults) == faults
    summary = checker.summary(result.evidence)
    assert summary["abandoned, and finished by recovery"] > 0
    assert summary["abandoned before any effect, and left so"] > 0


def test_build_that_does_not_store_a_steps_start_is_caught(tmp_path):
    # The one fault kills the worker. With this latency, many of its checkouts then wait for the mail service's reply.
    options = Options(steps=True, build="no-step-start", operations=130, faults=1, workers=1, clients=60, latency=0.4)
    assert "duplicate effect" in breaches(asyncio.run(run(options, tmp_path)))


def test_build_whose_recovery_starts_a_failed_purchase_is_caught(tmp_path):
    options = Options(steps=True, build="eager-recovery", operations=200, faults=2, workers=1, clients=20)
    assert "started by recovery" in breaches(asyncio.run(run(options, tmp_path)))


def test_checker_imports_nothing():
    tree = ast.parse(Path(checker.__file__).read_text())
    assert not [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


MAIL = Mail("m", pid=8, attempt=2, asked=102, sent=102.1)
# Attempt 1 came to the step at 100. Attempt 2 looked for its mail at 102, and it went out at 103.
LATE = {"mails": {"k": [MAIL, Mail("late", pid=7, attempt=1, asked=100, sent=103)]}, "misses": {"k": [(2, 102)]}}
FREEZE = {"frozen": [(7, 100.1, 102.9)]}
ABANDONED = {"never_retried": {"k"}, "told": {}, "audit": {}}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"orders": {"k": ["1", "2"]}}, {"duplicate effect"}),
        ({"charges": {"k": ["c", "d"]}}, {"duplicate effect"}),
        ({**LATE, **FREEZE}, {checker.FROZEN}),
        ({**LATE, "frozen": [(8, 100.1, 102.9)]}, {checker.STALLED}),
        ({**LATE, **FREEZE, "misses": {}}, {"duplicate effect"}),
        ({**LATE, **FREEZE, "misses": {"k": [(2, 100.5)]}}, {"duplicate effect"}),
        ({**LATE, **FREEZE, "misses": {"k": [(2, 104)]}}, {"duplicate effect"}),
        ({**LATE, **FREEZE, "mails": {"k": [*LATE["mails"]["k"], MAIL]}}, {"duplicate effect"}),
        ({**ABANDONED, "mails": {}}, {"half-done checkout"}),
        ({**ABANDONED, "orders": {}}, {"half-done checkout"}),
        ({**ABANDONED, "orders": {}, "charges": {}, "mails": {}}, set()),
        ({"cases": {"k"}}, {"open case"}),
        ({"ordered_by_recovery": {"k"}}, {"started by recovery"}),
        ({"charges": {"k": ["d"]}}, {"answer that does not match the effects"}),
        ({**LATE, **FREEZE, "audit": {"k": "1 c late"}}, {checker.FROZEN, "answer that does not match the effects"}),
        ({"audit": {"k": None}}, {"finished, but not replayed"}),
        ({"told": {}}, {"client kept retrying, and got no answer"}),
    ],
)
def test_checker_names_each_breach(changes, expected):
    evidence = checker.Evidence(lease=1)
    vars(evidence).update(
        keys=["k"], told={"k": {"1 c m"}}, orders={"k": ["1"]}, charges={"k": ["c"]}, mails={"k": [MAIL]}
    )
    vars(evidence).update({"audit": {"k": "1 c m"}, **changes})
    assert {name for name, keys in checker.check(evidence).items() if keys} == expected
