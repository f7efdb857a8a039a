"""Checks too heavy for every run. Their files lack the `test_` prefix, so pytest takes them only by name."""
