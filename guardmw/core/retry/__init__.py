"""Asking the model again, and joining its attempts into one reply."""
