"""Replay recorded exchanges through the guard, with your GUARDMW_ settings, and report harm and cost."""
