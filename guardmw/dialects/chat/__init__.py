"""OpenAI Chat Completions."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from guardmw.dialects.base import Dialect, Reader, Writer, bypass_by_tool_choice
from guardmw.dialects.body import THINKING_MEMBERS, RequestBody
from guardmw.dialects.chat.calls import WHOLE_MESSAGE
from guardmw.dialects.chat.conversation import ChatConversation, ChatTranscript, read_calls
from guardmw.dialects.chat.reader import ChatStreamReader
from guardmw.dialects.chat.writer import ChatStreamWriter, render_choice
from guardmw.dialects.choices import ChoiceDocumentReader, document_writer, read_options
from guardmw.dialects.history import Entry, PastResult, as_result, speaker_of
from guardmw.dialects.tools import ToolReader, asks_for_json
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_text


class Chat(Dialect):
    """`POST /v1/chat/completions`."""

    name = "chat"
    prompt_members = ("messages",)
    tool_members = ("tools", "functions")
    members = (
        *("model", "stream", "stream_options", "n", "tool_choice", "function_call", "parallel_tool_calls"),
        "response_format",
        *THINKING_MEMBERS,
        *prompt_members,
        *tool_members,
    )
    transcript = ChatTranscript
    conversation = ChatConversation
    document_member = b'"choices"'
    signature = re.compile(
        rb'"object": ?"chat\.completion|"choices": ?\[\s*\{[^{]{0,200}"(?:delta|message)":'
    )

    def read_request(self, body: RequestBody, max_tools: float) -> Request | None:
        if not body.is_array("messages"):
            return None
        request = read_options(body)
        tools = ToolReader(request, max_tools)
        tools.read_list(body, "tools")
        if tools.found_named:
            tools.read_choice(body, "tool_choice")
            request.parallel_calls = body.option("parallel_tool_calls") is not False
        else:
            tools.read_list(body, "functions")
            request.legacy_functions = tools.found_named
            tools.read_choice(body, "function_call")
        request.needs_call_ids = True
        request.thinking = body.thinking()
        request.wants_json = asks_for_json(body, "response_format")
        request.may_be_retried = request.choices == 1
        return request

    def reader(self, request: Request, streamed: bool) -> Reader:
        if streamed:
            return ChatStreamReader(request)
        return ChoiceDocumentReader(ChatStreamReader(request, WHOLE_MESSAGE))

    def writer(self, request: Request, streamed: bool, parsed: bool) -> Writer:
        return ChatStreamWriter(request) if streamed else document_writer(partial(render_choice, request))

    def read_entries(self, message: JSON) -> Iterator[Entry]:
        if message.get("role") in ("tool", "function"):
            yield PastResult(as_text(message.get("tool_call_id")), as_result(message.get("content")))
            return
        yield speaker_of(message)
        yield from read_calls(message)

    def bypass_vllm_parser(self, body: RequestBody) -> dict[str, Any]:
        return bypass_by_tool_choice(body)
