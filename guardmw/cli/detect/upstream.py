"""Finds the format, and what the server does to calls, by asking a running model for one."""

import json
import re
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from guardmw.cli.detect.probes import PLAIN, PROBES, TOOLS
from guardmw.cli.detect.ranking import BUILT_IN, Evidence, Finding, Fit, Sample, rank
from guardmw.core.requests.rewriting import PLAIN_FORMATS
from guardmw.parsers.prompting import PROMPTERS
from guardmw.parsers.registry import find_format
from guardmw.parsers.rows import ChannelFormat, Format
from guardmw.wire.jsonio import JSON, as_object, as_objects, as_text

_TIMEOUT = 300.0
_MAX_BYTES = 1 << 20
_QUESTION = {
    "role": "user",
    "content": "Call the tool log_tide with the port Vik and 2 days. Answer with that call alone.",
}
# What BACKEND=vllm puts in a request, before and after the server has refused it.
_KEEP_MARKERS = {"skip_special_tokens": False}
_BYPASS = {"tool_choice": "none", **_KEEP_MARKERS}
_IGNORES_TOOLS = "The model makes a call only if the tools are in its prompt."
_VLLM_HAS_NO_PARSER = re.compile("enable-auto-tool-choice|tool-call-parser")


@dataclass
class _Answer:
    """One reply of the server."""

    refusal: str = ""  # the status and the message of an HTTP error
    text: str = ""
    has_calls: bool = False
    was_cut: bool = False
    fit: Fit | None = None  # the format that reads a call in its text

    @property
    def markers(self) -> set[str]:
        """Those in its text with which that format begins a call."""
        if self.fit is None:
            return set()
        format = self.fit.format
        markers = {marker for form in format.forms for marker in form.triggers}
        if isinstance(format, ChannelFormat):
            markers.add("<|message|>")
        return {marker for marker in markers if marker in self.text}

    def lacks_markers_of(self, other: "_Answer") -> bool:
        return any(marker not in self.text for marker in other.markers)


class Server:
    """An OpenAI-compatible server. Its methods raise ValueError if it gives no HTTP reply."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._base = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Content-Type": "application/json", **headers}

    def only_model(self) -> str:
        _, reply = self._exchange("/models", None)
        names = [as_text(model.get("id")) for model in as_objects(reply.get("data"))]
        if len(names) != 1:
            listed = ", ".join(names[:20]) or "none"
            raise ValueError(f"name the model with --model; the server lists {listed}")
        return names[0]

    def ask(self, model: str, **members: Any) -> _Answer:
        return self._ask(model, {"messages": [_QUESTION], "tools": TOOLS, **members}, BUILT_IN)

    def ask_by_prompt(self, model: str) -> _Answer:
        """As BACKEND=prompt asks, with no FORMAT."""
        functions = (as_object(tool["function"]) for tool in TOOLS)
        system = {"role": "system", "content": PROMPTERS[find_format("hermes")]({}).instructions(functions)}
        formats = [find_format(prompter.name) for prompter in PROMPTERS.values()]
        return self._ask(model, {"messages": [system, _QUESTION]}, formats)

    def _ask(self, model: str, members: JSON, formats: Iterable[Format]) -> _Answer:
        request = {"model": model, "temperature": 0, "max_tokens": 1024, **members}
        status, reply = self._exchange("/chat/completions", request)
        if not (choices := as_objects(reply.get("choices"))):
            error = reply.get("error", reply)
            return _Answer(f"{status}: {as_object(error).get('message') or error}"[:300])
        message = as_object(choices[0].get("message"))
        text = as_text(message.get("content"))
        [best, *_] = rank([Evidence({PLAIN: Sample(text, PROBES[PLAIN])})], model, formats)
        fit = best if best.readings[PLAIN].calls else None
        was_cut = choices[0].get("finish_reason") == "length"
        return _Answer("", text, bool(message.get("tool_calls")), was_cut, fit)

    def _exchange(self, path: str, body: JSON | None) -> tuple[int, JSON]:
        request = urllib.request.Request(self._base + path, json.dumps(body).encode() if body else None)
        for name, value in self._headers.items():
            request.add_unredirected_header(name, value)  # a key must not follow a redirect
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # as the sidecar connects
        try:
            try:
                response = opener.open(request, timeout=_TIMEOUT)
            except HTTPError as error:
                response = error
            with response:
                status, data = response.status, response.read(_MAX_BYTES)
        except (OSError, HTTPException) as error:
            raise ValueError(f"cannot reach {self._base}: {getattr(error, 'reason', error)}") from None
        try:
            return status, as_object(json.loads(data))
        except (ValueError, RecursionError):
            return status, {"error": data[:200].decode(errors="replace")}


def detect_from_server(server: Server, model: str) -> Finding:
    plain = server.ask(model)
    if plain.refusal and not _VLLM_HAS_NO_PARSER.search(plain.refusal):
        return _by_prompt(server, model, plain)
    bypassed = server.ask(model, **_BYPASS if plain.refusal or plain.has_calls else _KEEP_MARKERS)
    if plain.has_calls:
        return _with_its_own_parser(bypassed)
    if plain.fit and not plain.lacks_markers_of(bypassed):
        kept = "calls and markers" if plain.markers else "calls"
        return _for_our_parser(plain, f"The server's own parser is off, and it leaves {kept} in the text.")
    if not bypassed.fit:
        return _by_prompt(server, model, plain)
    if is_refused := bool(plain.refusal):
        habit = "The server's own parser is off, and it refuses tools unless tool_choice is none."
        plain = server.ask(model, tool_choice="none")
    else:
        habit = "The server gives no structured calls."
    finding = _for_our_parser(bypassed, habit)
    if not is_refused and bypassed.fit.format.name in PLAIN_FORMATS:
        finding.warnings.append("It strips markers. Have your clients send skip_special_tokens: false.")
        return finding
    finding.settings["backend"] = "vllm"
    if plain.lacks_markers_of(bypassed) or not plain.text.strip():
        lost = "markers" if plain.text.strip() else "calls"
        finding.notes.append(f"It strips {lost} from the text, which BACKEND=vllm prevents.")
    return finding


def _by_prompt(server: Server, model: str, plain: _Answer) -> Finding:
    """For a server that has refused the tools, or whose model has made no call."""
    prompted = server.ask_by_prompt(model)
    if plain.refusal and prompted.refusal:
        raise ValueError(f"the server answered {plain.refusal}")
    habit = f"The server refuses tools, with {plain.refusal}" if plain.refusal else _IGNORES_TOOLS
    if prompted.fit:
        finding = _for_our_parser(prompted, habit)
        if finding.settings["format"] == "hermes":  # it has followed the prompt, which shows no training
            del finding.settings["format"]
    elif plain.refusal:
        finding = Finding(notes=[habit], warnings=[_why_no_call(prompted)])
    else:
        return Finding(notes=[_why_no_call(plain), "It makes no call with the tools in its prompt either."])
    finding.settings["backend"] = "prompt"
    return finding


def _with_its_own_parser(bypassed: _Answer) -> Finding:
    notes = ["The server's own parser is on. The guard holds and checks the calls that it gives."]
    if bypassed.fit:
        name = bypassed.fit.format.name
        notes.append(
            f"The model writes {name}. For the guard to parse, switch that parser off and detect again."
        )
    elif not (bypassed.refusal or bypassed.has_calls or bypassed.text.strip()):
        notes.append("It strips calls from the text when tool_choice is none.")
    return Finding({"format": "none"}, notes)


def _for_our_parser(answer: _Answer, habit: str) -> Finding:
    assert answer.fit
    format = answer.fit.format
    finding = Finding({"format": format.name}, [habit, f"{format.name} reads the model's call."])
    if _starts_in_reasoning(format, answer.text):
        finding.settings["starts_in_reasoning"] = "true"
    if not answer.markers:
        finding.warnings.append(
            "The call has no marker. If the server has stripped one, the format may be another."
        )
    if answer.fit.misread:
        finding.warnings.append(f"What {format.name} reads is not the call that the model was asked for.")
    return finding


def _starts_in_reasoning(format: Format, text: str) -> bool:
    """Whether a think block closes before any opener, and before any framing of the answer."""
    # An opener's first closer is its own. Any other is a tag of the answer.
    closers = dict(reversed(format.reasoning))
    markers = (*closers, *closers.values(), *format.framing)
    first = min((marker for marker in markers if marker in text), key=text.index, default="")
    return first in closers.values() and not text.lstrip().startswith(format.no_reasoning)


def _why_no_call(answer: _Answer) -> str:
    if answer.refusal:
        return f"The server answered {answer.refusal}"
    if answer.was_cut:
        return "The model ran out of tokens before it made a call."
    if not answer.text.strip():
        return "The reply has no text and no call, so the server seems to strip calls."
    cause = "The server may strip its markers" if "log_tide" in answer.text else "It may not call tools"
    return f"No format reads a call in the model's reply. {cause}: {answer.text.strip()[:200]}"
