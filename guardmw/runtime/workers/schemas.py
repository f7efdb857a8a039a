"""Checks a call's arguments against its tool's JSON Schema, which comes from an untrusted client.

A few bytes of `pattern` or `$ref` can cost hours or gigabytes, and no thread can be stopped from outside.
So the checks run in child processes.
"""

from guardmw.runtime.workers.processes import ChildDied, Pool

pool = Pool("schema_child.py", max_idle=8, quiet=True)  # a crash report might quote an argument


def check_arguments(schema_json: bytes, arguments: str, timeout: float) -> str | None:
    """Return `None` if the arguments fit the schema, or else a short cause that holds no argument value.

    A schema that is invalid, refers to another document or needs over `timeout` seconds fails the check.
    Starting a process does not count toward `timeout`. This blocks, so call it in a worker thread.
    """
    try:
        child = pool.take()
        (cause, is_small), _ = child.ask((schema_json, arguments), timeout)
    except ChildDied as death:
        if death.seconds >= timeout:
            return f"checking the schema took more than {timeout:g} s"
        return "checking the schema ran out of memory or crashed"
    except OSError as error:
        return f"the schema checker could not start: {error}"
    if is_small:
        pool.give_back(child)
    else:
        child.kill()
    return None if cause is None else str(cause)
