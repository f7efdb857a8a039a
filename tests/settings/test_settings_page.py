"""Keeps the tables of docs/settings.md derived from `Settings`. Run as a module, it writes them."""

import re
from dataclasses import fields
from pathlib import Path

from guardmw import Reason, Settings
from guardmw.settings import spell

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
TABLES = re.compile(
    r"(?<=<!-- tables: python -m tests.settings.test_settings_page -->\n).*(?=<!-- end -->)", re.DOTALL
)

# Each table begins at this field.
HEADINGS = {
    "enabled": "Behaviour",
    "max_tool_call_bytes": "Sizes and counts",
    "first_token_timeout": "Times",
    "allow_tools": "Tools",
    "repair": "Recovery",
    "tokenizer": "Tokens",
    "offload": "Workers, logs and metrics",
    "config": "Operating",
}
# Any other setting's trip reason, if it has one, is its name without `max_`.
REASONS = {
    "on_unknown": "unknown_reply",
    "max_whitespace_run": "whitespace",
    "max_repetition_bytes": "repetition",
    "allow_tools": "tool_denied",
    "deny_tools": "tool_denied",
    "validate_arguments": "schema",
    "on_call": "tool_denied",
    "on_call_timeout": "tool_denied",
}


def reason_of(name):
    reason = REASONS.get(name, name.removeprefix("max_"))
    return reason if reason in set(Reason) else None


def default_of(setting):
    return setting.default if isinstance(setting.default, str) else spell(setting.name, setting.default)


def tables():
    groups = {}
    for setting in fields(Settings):
        if setting.name in HEADINGS:
            rows = groups[HEADINGS[setting.name]] = []
        reason = reason_of(setting.name)
        rows.append(
            {
                "Setting": f"`{setting.name.upper()}`",
                "Default": f"`{default_of(setting)}`" if setting.default else "unset",
                "Trip reason": f"`{reason}`" if reason else "",
                "Meaning": setting.metadata["doc"],
            }
        )
    lines = []
    for heading, rows in groups.items():
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        lines += [f"## {heading}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [f"| {' | '.join(row[column] for column in columns)} |" for row in rows] + [""]
    return "\n".join(["", *lines, ""])


def test_the_tables_follow_the_dataclass():
    advice = "docs/settings.md is out of date: run python -m tests.settings.test_settings_page"
    assert TABLES.search(PAGE.read_text("utf-8"))[0] == tables(), advice


def test_the_page_names_every_trip_reason():
    page = PAGE.read_text("utf-8")
    assert [reason for reason in Reason if f"`{reason}`" not in page] == []


if __name__ == "__main__":
    PAGE.write_text(TABLES.sub(lambda _: tables(), PAGE.read_text("utf-8")), "utf-8")
