"""BACKEND=prompt: tools go into the system prompt, and earlier calls and results become text.

A server reuses its work on a prompt that begins with the last one. So the system prompt has all the tools,
whatever the request chooses among them, and the choice follows the last message.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import groupby

from guardmw.core.context import ReplyContext
from guardmw.dialects.history import PastCall, Role
from guardmw.dialects.transcript import Message, Piece, Result, Transcript, joined
from guardmw.parsers.prompting import PROMPTERS, Prompter, WrittenCall, as_json, as_quoted
from guardmw.request import Declaration, Request
from guardmw.settings import format_given, parser_for
from guardmw.violations import NAME_CHARACTERS, LogNote, Reason, Violation, printable
from guardmw.wire.decoding import decode_schema
from guardmw.wire.jsonio import JSON, as_text, dumps

_INPUT = "input"  # the one parameter of a tool that takes free text
# A small model that was not trained on the tags of a result copies a message that begins with one.
_BEFORE_RESULTS = "Your call returned:"
_NO_RESULT = Result("", ["This call has no result."])


def with_tools_in_prompt(transcript: Transcript, context: ReplyContext) -> JSON | None:
    """None if the request has nothing to do with tools. Raises a Violation if it cannot be rewritten."""
    request, messages = context.request, list(transcript.messages())
    if request.is_assumed:
        raise _refusal("cannot read this request; send it plain, or with gzip or deflate")
    if not (request.tools or transcript.mentions_tools or any(one.calls or one.results for one in messages)):
        return None
    if request.expects_calls and request.resumable and not request.stream:
        raise _refusal("cannot read the calls of a background response unless it is streamed")
    tools = _offered_tools(transcript, context)
    prompter = PROMPTERS[parser_for(context.settings, request.model)](request.schemas)
    heading = "" if format_given(context.settings, request.model) else _BEFORE_RESULTS
    messages = list(_as_text(messages, prompter, request, heading))
    if not tools:
        return transcript.write(messages, "")
    if choice := _choice(request, tools):
        _add_to_last_words(messages, choice)
    return transcript.write(messages, "\n".join(_instructions(transcript, prompter, request, tools)))


def _refusal(cause: str) -> Violation:
    return Violation(Reason.UNSUPPORTED_REQUEST, detail=f"BACKEND=prompt {cause}")


# Tools


def _offered_tools(transcript: Transcript, context: ReplyContext) -> dict[str, Declaration]:
    """By the name that the model is to write. Agents add a hosted tool to their own, which is no error."""
    request, left_out = context.request, dict.fromkeys(transcript.undescribed_tools())
    tools = {
        f"{tool.namespace}.{tool.name}" if tool.namespace else tool.name: tool
        for tool in request.declarations
        if tool.namespace or tool.name not in left_out
    }
    is_allowed = any(request.allows(tool.name, tool.namespace) for tool in tools.values())
    if (request.requires_call and not is_allowed) or (left_out and not tools):
        raise _refusal("can offer only declared function and custom tools, and the request demands another")
    if left_out:
        names = printable(", ".join(left_out)[:NAME_CHARACTERS])
        context.emit(LogNote("guardmw.tools_left_out", None, f"the request has no schema for {names}"))
    return tools


def _instructions(
    transcript: Transcript, prompter: Prompter, request: Request, tools: dict[str, Declaration]
) -> Iterator[str]:
    yield prompter.instructions(map(_as_function, tools, tools.values()))
    for namespace, description in request.namespaces.items():
        if description:
            yield f"About the functions named {as_json(namespace + '.*')}: {as_json(description)}"
    if request.wants_json and request.expects_calls:  # the server's grammar would leave no room for a call
        schema = decode_schema(dumps(transcript.take_answer_format()))
        fits = f" that fits this schema: {as_json(schema)}" if schema else "."
        yield f"In place of plain words, your final answer must be only JSON{fits}"
    if request.legacy_functions or not request.parallel_calls:
        yield "Make at most one call in each reply."


def _as_function(name: str, tool: Declaration) -> JSON:
    schema = decode_schema(tool.schema) or {"type": "object", "properties": {}}
    if tool.free_text:
        text = {"description": f"Text in this grammar:\n{tool.grammar}"} if tool.grammar else {}
        schema = {"type": "object", "properties": {_INPUT: {"type": "string", **text}}, "required": [_INPUT]}
    description = {"description": tool.description} if tool.description else {}
    return {"name": name, **description, "parameters": schema}


def _choice(request: Request, tools: dict[str, Declaration]) -> str:
    allowed = [name for name, tool in tools.items() if request.allows(tool.name, tool.namespace)]
    if not (request.expects_calls and allowed):
        return "Call no function in this reply."
    which = " or ".join(map(as_json, allowed)) if request.names_a_tool else "a function"
    if request.requires_call:
        return f"In this reply you must call {which}."
    return f"In this reply you may call only {which}." if request.names_a_tool else ""


def _add_to_last_words(messages: list[Message], text: str) -> None:
    """In the last message that the model answers, since a turn of its own would break the order of roles."""
    if last := next((message for message in reversed(messages) if message.role is Role.USER), None):
        last.content, last.original = [*last.content, f"\n{text}"], None
    else:
        messages.append(Message(Role.USER, [text]))


# Earlier turns


def _as_text(
    messages: list[Message], prompter: Prompter, request: Request, heading: str
) -> Iterator[Message]:
    """Messages of one role in a row become one, if they have calls or results. So roles still alternate."""
    calls: list[PastCall] = []
    for role, run in _runs(messages):
        results = [result for message in run for result in message.results]
        own_calls = [call for message in run for call in message.calls]
        if not (own_calls or results):
            yield from run
            continue
        said = [message for message in run if message.role is role]
        content: list[Piece] = [heading] if results else []
        content += (piece for one in _in_order(calls, results) for piece in _write_result(one, prompter))
        content += (piece for message in said for piece in message.content)
        if calls := own_calls:
            text = prompter.calls([_as_written(call, request) for call in calls])
            texts = (at for at, piece in enumerate(content) if isinstance(piece, str))
            content.insert(next(texts, len(content)) if prompter.calls_come_first else len(content), text)
        members = {name: value for message in said for name, value in message.members.items()}
        merged, others = Message(role, content, members=members), [one for one in run if one.role is not role]
        yield from (*others, merged) if calls else (merged, *others)  # reasoning precedes the model's turn


def _runs(messages: Iterable[Message]) -> Iterator[tuple[Role, list[Message]]]:
    """An item that is no turn does not end a run."""
    role = Role.OTHER

    def speaker(message: Message) -> Role:
        nonlocal role
        role = role if message.role is Role.OTHER else message.role
        return role

    return ((speaker, list(run)) for speaker, run in groupby(messages, speaker))


def _as_written(call: PastCall, request: Request) -> WrittenCall:
    """Arguments that are not a JSON object go in as free text, so that the model sees no broken call."""
    tool = request.tools.get(call.name) or request.tools.get(call.name.rpartition(".")[2])
    if tool and tool.free_text:
        return call.name, {_INPUT: call.arguments}
    arguments = decode_schema(call.arguments.strip().encode(errors="backslashreplace") or b"{}")
    return call.name, arguments if isinstance(arguments, dict) else {_INPUT: call.arguments}


def _in_order(calls: list[PastCall], results: list[Result]) -> list[Result]:
    """The text has no ids, so only its place shows which call a result answers."""
    waiting = defaultdict[str, deque[Result]](deque)
    for result in results:
        waiting[result.id].append(result)
    ordered = [waiting[call.id].popleft() if waiting[call.id] else _NO_RESULT for call in calls]
    return ordered if results and not any(waiting.values()) else results


def _write_result(result: Result, prompter: Prompter) -> list[Piece]:
    opener, closer = prompter.result_tags
    pieces = [as_quoted(piece) if isinstance(piece, str) else piece for piece in joined(result.content)]
    if all(isinstance(piece, str) for piece in pieces):
        return [opener + "".join(map(as_text, pieces)) + closer]
    return [opener.strip(), *pieces, closer.strip()]
