"""Adds up records, in bounded memory."""

from collections import Counter
from typing import Any

from guardmw.cli.report.reading import Record
from guardmw.core.calls.tally import HANDED_BACK, LOST, RIGHT, Outcome
from guardmw.violations import NAME_CHARACTERS, printable, printable_name

OTHERS = "(others)"
_NO_NAME = "(no name)"
_MAX_NAMES = 2000

Shares = tuple[int, int, int]  # how many were right at once, saved and lost


class Table:
    """Counts by name. When full, it merges its rarer half into `OTHERS`, so a busy name keeps its row."""

    def __init__(self) -> None:
        self.rows: dict[str, Counter[str]] = {}

    def __getitem__(self, name: str | None) -> Counter[str]:
        name = printable_name(name) or _NO_NAME
        if name not in self.rows:
            if len(self.rows) >= _MAX_NAMES:
                self._merge_rare_names()
            self.rows.setdefault(name, Counter())
        return self.rows[name]

    def _merge_rare_names(self) -> None:
        others = self.rows.pop(OTHERS, Counter())
        totals = {name: sum(counts.values()) for name, counts in self.rows.items()}
        for name in sorted(totals, key=totals.__getitem__)[: _MAX_NAMES // 2]:
            for key, count in self.rows.pop(name).items():
                others[key] += count
        self.rows[OTHERS] = others

    def sum(self) -> Counter[str]:
        return sum(self.rows.values(), Counter())


def shares(counts: Counter[str], prefix: str = "") -> Shares:
    right, *saved, lost = (counts[prefix + outcome] for outcome in Outcome)
    return right, sum(saved), lost


def worst_first(rows: dict[str, Counter[str]], prefix: str = "") -> list[str]:
    def rank(name: str) -> tuple[float, float, int, str]:
        right, saved, lost = shares(rows[name], prefix)
        total = right + saved + lost
        return -lost / (total or 1), -saved / (total or 1), -total, name

    return sorted(rows, key=rank)


class Totals:
    """Each table counts by outcome. `models` counts both calls and, with the prefix `reply_`, replies."""

    def __init__(self) -> None:
        self.replies = 0
        self.shadowed = 0  # replies under SHADOW=all
        self.models, self.tools, self.causes, self.fixes = Table(), Table(), Table(), Table()
        self._request_ids: dict[tuple[str, Outcome], str] = {}

    def add(self, record: Record) -> None:
        self.replies += 1
        self.shadowed += not record.enforced
        model = self.models[record.model]
        model["reply_" + record.outcome] += 1
        model["retries"] += record.attempts - 1
        model["from_text"] += record.from_text
        model["trips"] += record.trips
        for row in record.tally:
            if row.calls:
                model[row.outcome] += row.calls
                self.tools[row.tool][row.outcome] += row.calls
            if row.outcome is not RIGHT and row.cause:
                self.causes[row.cause][row.outcome] += row.calls or 1
                kind = row.cause[:NAME_CHARACTERS], row.outcome
                if kind in self._request_ids or len(self._request_ids) < _MAX_NAMES:
                    self._request_ids[kind] = record.request_id[:NAME_CHARACTERS]
            if row.fix:
                fix = (
                    f"{row.fix} for {record.model or _NO_NAME}" if row.fix.startswith("FORMAT=") else row.fix
                )
                self.fixes[fix][row.outcome] += row.calls or 1

    def faults(self) -> list[dict[str, Any]]:
        """The worst outcome first, and within it the commonest cause."""
        return [
            {"outcome": outcome, "cause": cause, "count": counts[outcome], "request_id": request_id}
            for outcome in reversed(Outcome)
            for cause, counts in sorted(self.causes.rows.items(), key=lambda row: -row[1][outcome])
            if counts[outcome]
            for request_id in [printable(self._request_ids.get((cause, outcome), ""))]
        ]

    def settings(self) -> dict[str, dict[str, int]]:
        rows = sorted(self.fixes.rows.items(), key=lambda row: (-row[1][LOST], -row[1][HANDED_BACK]))
        return {fix: {LOST: counts[LOST], HANDED_BACK: counts[HANDED_BACK]} for fix, counts in rows}

    def as_json(self) -> dict[str, Any]:
        models, tools = self.models.rows, self.tools.rows
        return {
            "total": _of_model(self.models.sum()) | {"shadowed_replies": self.shadowed},
            "models": {name: _of_model(models[name]) for name in worst_first(models)},
            "tools": {name: _of_calls(tools[name]) for name in worst_first(tools)},
            "faults": self.faults(),
            "settings": self.settings(),
        }


def _of_calls(counts: Counter[str]) -> dict[str, Any]:
    return {"calls": sum(shares(counts))} | {outcome: counts[outcome] for outcome in Outcome}


def _of_model(counts: Counter[str]) -> dict[str, Any]:
    replies = {outcome: counts["reply_" + outcome] for outcome in Outcome}
    others = {key: counts[key] for key in ("from_text", "retries", "trips")}
    return {"replies": sum(replies.values()), **_of_calls(counts), **others, "replies_by_outcome": replies}
