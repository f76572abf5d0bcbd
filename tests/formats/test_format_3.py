"""Records with steps must open in every later release. If a test here fails, mend the code, not the fixture."""

import base64
import json

import pytest

from idempotency import Cases
from idempotency.stores._backend import Write
from idempotency.stores._store import backend_in
from tests.formats.stepped import FIXTURE, make_app, send, store_at


@pytest.fixture(params=["plain", "encrypted"])
async def restored(request, monkeypatch):
    """The records, as if they had been written an hour ago, so that the crashed one's lease has lapsed."""
    store = store_at("memory://", request.param)
    backend = backend_in(store)
    with monkeypatch.context() as patch:
        patch.setattr(backend, "_clock", lambda clock=backend._clock: clock() - 3_600_000)
        for name, text in json.loads(FIXTURE.read_text())[request.param].items():
            data = base64.b64decode(text)
            assert (data if backend.cipher is None else backend.cipher.open(name, data[1:]))[0] == 3
            await backend.create(name, Write(b"restored", data, None, 0))
    yield store
    await store.aclose()


async def test_operations_resume_across_an_upgrade(restored):
    app = make_app(restored, broken=False)
    assert (await send(app, "held")).json()["step"] == "charge"
    for key, charge in {"confirmed": "by hand", "rerun": "charged", "checked": "found", "crashed": "charged"}.items():
        assert (await send(app, key)).json() == ["19.90", charge]
    assert (await send(app, "webhook")).json() == "charged"
    assert app.calls == ["charge rerun", "charge crashed", "charge webhook"]


async def test_cases_with_steps_open_whole(restored):
    cases = {case.key: case async for case in Cases(restored).list()}
    assert {key: (case.state, [step.remedy for step in case.steps]) for key, case in cases.items()} == {
        "held": ("unknown", [None, "person"]),
        "confirmed": ("unfinished", [None, None]),
        "rerun": ("unfinished", [None, "rerun"]),
        "checked": ("unfinished", [None, "check"]),
        "crashed": ("unfinished", [None, "rerun"]),
        "webhook": ("unfinished", []),
    }
    assert cases["held"].steps[1].cause == "TimeoutError"
    assert cases["held"].where.endswith("charge")
    assert [settlement.step for settlement in cases["confirmed"].settlements] == ["charge"]
