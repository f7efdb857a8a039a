"""What stands between the agent and the model. Each row is a column of the table and a bar of the chart."""

from typing import NamedTuple

DIRECT = "direct"


class Mode(NamedTuple):
    title: str
    settings: dict[str, str] | None  # the sidecar's, or None for no sidecar
    server_knows_tools: bool = True


MODES = {
    DIRECT: Mode("Alone", None),
    "default": Mode("guardmw", {}),
    "retries": Mode("guardmw, RETRIES=2", {"RETRIES": "2"}),
    "prompt": Mode("BACKEND=prompt", {"BACKEND": "prompt"}, server_knows_tools=False),
}
