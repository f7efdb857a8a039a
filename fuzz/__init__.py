"""Fuzzers: `python -m fuzz [TARGET...] [--seconds N]`.

Each target is a module with `check(data)`, which raises on a finding, and `seeds()`.
"""

TARGETS = ("framer", "scanner", "pythonic", "repair", "parsers", "scripts", "events")
