"""Google's Gemini API, and Vertex AI's. The path names the model, and says whether the reply is streamed."""

import re
from collections.abc import Iterator

from guardmw.dialects import history
from guardmw.dialects.base import Dialect, Reader, Writer, model_in_path
from guardmw.dialects.body import RequestBody
from guardmw.dialects.gemini import requests
from guardmw.dialects.gemini.replies import (
    CandidatesReader,
    GeminiDocumentWriter,
    GeminiStreamWriter,
    error_object,
    token_counts,
)
from guardmw.dialects.gemini.transcript import GeminiTranscript
from guardmw.dialects.history import Turn
from guardmw.events import Usage
from guardmw.request import Request
from guardmw.wire.framing import BlankLineEventStream
from guardmw.wire.jsonio import JSON, dumps


class Gemini(Dialect):
    """`POST .../models/MODEL:streamGenerateContent?alt=sse`, and `:generateContent`."""

    name = "gemini"
    prompt_members = ("contents", "systemInstruction", "system_instruction")
    tool_members = ("tools",)
    members = (*prompt_members, *tool_members, *requests.OPTIONS)
    stream_framing = BlankLineEventStream
    releases = ("call", "reply")
    transcript = GeminiTranscript
    document_member = b'"candidates"'
    identity_members = ("responseId",)
    usage_member = "usageMetadata"
    usage_marker = b'"usageMetadata"'
    unknown_hint = "have clients ask for a stream with ?alt=sse"
    signature = re.compile(rb'"candidates": ?\[\s*\{[^{]{0,200}"content":')

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        return requests.read_request(body, max_tools) if body.has("contents") else None

    def without_prompts(self, body: RequestBody) -> JSON:
        return requests.without_prompts(body)

    def read_path(self, path: str, request: Request) -> None:
        request.model = model_in_path(path)
        request.stream = not path.rstrip("/").lower().endswith(":generatecontent")

    def reader(self, request: Request, streamed: bool) -> Reader:
        return CandidatesReader(request, streamed)

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return GeminiStreamWriter(request) if streamed else GeminiDocumentWriter()

    def last_turns(self, body: RequestBody) -> Iterator[Turn]:
        return history.last_turns(body, "contents", requests.read_content)

    def ends_with_user(self, body: RequestBody) -> bool:
        return requests.ends_with_user(body)

    def with_note(self, body: RequestBody, note: str) -> bytes:
        return requests.with_note(body, note)

    def usage_of(self, counted: Usage) -> JSON:
        return token_counts(counted)

    def error_body(self, status: int, code: str, message: str, details: JSON | None = None) -> bytes:
        return dumps(error_object(status, message, details))
