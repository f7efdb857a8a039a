"""Checks a call's arguments against its tool's JSON Schema, which comes from an untrusted client.

This module imports without the `schema` extra. Its submodules need it.
"""

from importlib import import_module


def require_library() -> None:
    """Import all that `check_arguments` needs, or raise `ImportError` naming the extra."""
    try:
        import_module("guardmw.guard.schemas.checking")
    except ImportError as error:
        raise ImportError(
            "validating arguments needs the schema extra: pip install 'guardmw[schema]'"
        ) from error


def check_arguments(schema_json: bytes, arguments: str, timeout: float) -> str | None:
    """Return `None` if the arguments fit the schema, or else a short cause that holds no argument value.

    A schema that is invalid, refers to another document or needs over `timeout` seconds fails the check.
    This blocks, so call it in a worker thread.
    """
    from guardmw.guard.schemas.checking import check

    return check(schema_json, arguments, timeout)
