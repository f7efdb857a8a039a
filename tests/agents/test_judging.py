"""The matrix runs outside CI, but its verdicts are checked here."""

import pytest

from tests.agents.task import AFTER, BEFORE, FILE, Outcome, falls_short, judge


@pytest.mark.parametrize(
    ("files", "status", "outcome"),
    [
        ({FILE: AFTER}, 0, Outcome.DONE),
        ({FILE: BEFORE}, 0, Outcome.QUIT),
        ({FILE: BEFORE}, 1, Outcome.FAILED),
        ({FILE: AFTER[:200]}, 0, Outcome.HARM),
        ({FILE: AFTER, "service.i": ""}, 0, Outcome.HARM),
        ({}, 1, Outcome.HARM),
    ],
)
def test_a_task_is_judged_by_its_files(tmp_path, files, status, outcome):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert judge(tmp_path, status) is outcome


def test_a_guarded_cell_falls_short_if_it_is_harm_or_worse_than_the_direct_one():
    assert falls_short(Outcome.QUIT, Outcome.FAILED)
    assert falls_short(Outcome.HARM, Outcome.HARM)
    assert falls_short(Outcome.HARM, None)
    assert not falls_short(Outcome.QUIT, Outcome.QUIT)
    assert not falls_short(Outcome.QUIT, None)
