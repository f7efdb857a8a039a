"""Limits, holding and tool policy, on parts that no longer belong to any dialect. Nothing here does I/O."""
