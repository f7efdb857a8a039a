"""For adding a row of your own to the table of tool-call formats."""

from guardmw.parsers.bodies.json import JsonEnvelope, NameThenJson
from guardmw.parsers.bodies.literal import LiteralCall
from guardmw.parsers.bodies.tagged import TaggedValues
from guardmw.parsers.registry import register_format
from guardmw.parsers.rows import Form, Format

__all__ = ["Form", "Format", "JsonEnvelope", "LiteralCall", "NameThenJson", "TaggedValues", "register_format"]
