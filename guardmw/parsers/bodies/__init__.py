"""The readers of one call's name and arguments: JSON, tagged values, and Python's or Gemma's literals."""
