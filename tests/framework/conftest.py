import sys

import pytest
from commands import invoke
from jobs import OWN_MODEL, settings


@pytest.fixture(scope="session")
def two_ranks(world, tmp_path_factory):
    """A finished run of compact_va/smoke on one node with two ranks. Tests must not change it."""
    run = tmp_path_factory.mktemp("two_ranks") / "run"
    invoke("train", "compact_va/smoke", *settings(world, run, "trainer.devices=2"))
    return run


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    """An experiment whose model is in the user's own package, which only this process can import. It is in the cwd."""
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "__init__.py").write_text("")
    (tmp_path / "lab" / "planner.py").write_text(OWN_MODEL)
    shown = invoke("train", "compact_va/smoke", "--show")
    (tmp_path / "own.yaml").write_text(shown.replace("kind: compact_va", "kind: lab.planner:Pausing"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield "own.yaml"
    for name in ("lab", "lab.planner"):
        sys.modules.pop(name, None)
