"""The limits on a whole reply: its time, its memory, its tokens, and loops in its text."""
