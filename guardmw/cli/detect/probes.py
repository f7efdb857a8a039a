"""The calls that a template is given to write. Each has a value that some format finds hard."""

from typing import Any

Call = tuple[str, dict[str, Any]]

_STRING = {"type": "string"}


def _object(**properties: Any) -> dict[str, Any]:
    """Some templates fail on an object that does not say what else it may hold."""
    return {"type": "object", "properties": properties, "additionalProperties": _STRING}


_PARAMETERS: dict[str, dict[str, Any]] = {
    "log_tide": {
        "port": _STRING,
        "remark": _STRING,
        "days": {"type": "integer"},
        "height": {"type": "number"},
        "rising": {"type": "boolean"},
        "buoys": {"type": "array", "items": _STRING},
        "berth": _object(quay=_STRING, place={"type": "integer"}),
        "readings": {
            "type": "array",
            "items": _object(level={"type": "number"}),
        },
    },
    "ring_bell": {},
}
SCHEMAS = {
    name: {
        "type": "object",
        "properties": {key: {**schema, "description": f"The {key}."} for key, schema in parameters.items()},
        "required": [],
    }
    for name, parameters in _PARAMETERS.items()
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does as it says.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


def _remark(text: str) -> list[Call]:
    return [("log_tide", {"remark": text, "port": "Vik"})]


PLAIN = "a plain call"
PROBES: dict[str, list[Call]] = {
    PLAIN: [("log_tide", {"port": "Vik", "days": 2})],
    "no arguments": [("ring_bell", {})],
    "two calls": [("log_tide", {"port": "Vik"}), ("ring_bell", {})],
    "a negative fraction": [("log_tide", {"height": -1.25})],
    "a boolean": [("log_tide", {"rising": True})],
    "a list": [("log_tide", {"buoys": ["north", "7"]})],
    "an object": [("log_tide", {"berth": {"quay": "east", "place": 3}})],
    "objects in a list": [("log_tide", {"readings": [{"level": 0.5}, {"level": 2.5}]})],
    "a string of digits": _remark("007"),
    "an empty string": _remark(""),
    "quotes": _remark("""She said "it's high", twice."""),
    "backslashes": _remark(r"C:\tides\new \d+"),
    "lines of code": _remark("def high():\n    return {'m': [1, 2]}\n"),
    "outer whitespace": _remark("\n  calm  \n"),
    "markup": _remark("<b>ebb & flow</b> > 1"),
    "other scripts": _remark("Þorlákshöfn 潮 🌊"),
}
