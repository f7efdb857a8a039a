"""Runs `create_parser` with repair on, under several chunkings."""

from guardmw import create_parser
from tests.parsers.reading import Result, chunked

TEXT, COUNT = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "tide_at": {
        "properties": {"port": TEXT, "days": COUNT, "note": TEXT, "html": TEXT, "at": {"type": "array"}}
    },
    "ring_bell": {"properties": {}},
}
VIK = ("tide_at", {"port": "Vik", "days": 2})


def declare(schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in schemas.items()
    ]


def parse_chunks(format, chunks, schemas=SCHEMAS, repair="on", cut=False, **options):
    parser, result = create_parser(format, declare(schemas), repair=repair, **options), Result()
    for events in [*map(parser.feed, chunks), parser.close(cut)]:
        for event in events:
            result.add(event)
    return result


def parse(format, text, *args, **options):
    result = parse_chunks(format, [text], *args, **options)
    for size in (1, 3, 16):
        assert parse_chunks(format, chunked(text, size), *args, **options) == result
    return result


def hermes(arguments, name="tide_at"):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'
