"""`status` shows this process's fallbacks if it builds layers, and else those of the last one that did."""

import pytest

from dlpatch.kernels import fallbacks
from dlpatch.vendors import journal


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    def forget():
        monkeypatch.setattr(fallbacks, "_recorded", {})
        monkeypatch.setattr(fallbacks, "listeners", [])
        monkeypatch.setattr(journal, "_started", set())

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forget()
    return forget


def test_the_last_run_is_shown_until_this_process_builds_layers(new_process):
    journal.start("acme")
    fallbacks.record("linear", "too wide")
    assert journal.read("acme") == [("linear", "too wide")]

    new_process()
    fallbacks.listeners.append(lambda: None)
    assert journal.read("acme") == [("linear", "too wide")]
    assert journal.read("other") == []
    journal.start("acme")
    assert journal.read("acme") == []
