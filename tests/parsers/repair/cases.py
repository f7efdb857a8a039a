"""Replies with slips, and the calls that they mean."""

import json

from tests.harness import DATA

CASES = [json.loads(line) for line in (DATA / "repairs.jsonl").read_text(encoding="utf-8").splitlines()]
