class CommandError(Exception):
    """Something that the user can mend. It is printed as one line, without a traceback."""
