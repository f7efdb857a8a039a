"""Thousands of streams at once through uvicorn, healthy and not: `python -m benchmarks.soak`."""
