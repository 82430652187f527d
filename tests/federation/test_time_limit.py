"""Work under a deadline, on the real clock. No test needs anything to be quick."""

import multiprocessing
import time

import pytest

from fedpriv.federation import time_limit


@pytest.mark.parametrize("work", [lambda: b"real", lambda: None, lambda: time.sleep(3600)])
def test_nothing_returns_before_the_deadline_or_outlives_it(work):
    before, ends = set(multiprocessing.active_children()), time.monotonic() + 0.2
    result = time_limit.by_deadline(work, b"none", ends)
    assert time.monotonic() >= ends
    assert result in ((b"real", True), (b"none", False))
    for child in set(multiprocessing.active_children()) - before:
        child.join()  # it would take an hour if it had not been killed


@pytest.mark.parametrize(
    ("work", "expected"),
    [(lambda: b"real", b"real"), (lambda: None, b"none"), (lambda: b"too long", b"none")],
)
def test_only_a_whole_result_takes_the_fallbacks_place(work, expected, monkeypatch):
    monkeypatch.setattr(time_limit, "sleep_until", lambda _: None)
    ends = time.monotonic() + 600
    assert time_limit.by_deadline(work, b"none", ends) == (expected, expected == b"real")
