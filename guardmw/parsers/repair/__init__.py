"""Mends a finished call that has exactly one reading. It never closes a cut, drops a member or guesses."""
