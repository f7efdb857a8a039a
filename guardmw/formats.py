"""For adding a row of your own to the table of tool-call formats."""

from guardmw.parsers.json_bodies import JsonEnvelope, NameThenJson
from guardmw.parsers.literal_body import LiteralCall
from guardmw.parsers.registry import register_format
from guardmw.parsers.rows import Form, Format
from guardmw.parsers.tagged_body import TaggedValues

__all__ = ["Form", "Format", "JsonEnvelope", "LiteralCall", "NameThenJson", "TaggedValues", "register_format"]
