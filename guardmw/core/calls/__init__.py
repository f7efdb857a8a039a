"""A reply's calls, structured or in its text: held, repaired, checked, and then sent or withheld."""
