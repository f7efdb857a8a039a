"""Builds the client's side of an Interactions reply."""

from guardmw.dialects.base import DETAILS_KEY, DONE
from guardmw.dialects.blocks.indexed import IndexedBuilder
from guardmw.dialects.blocks.reader import DONE_KIND, Block, IndexedBlock, Part, block_of
from guardmw.dialects.interactions.reader import (
    COMPLETED,
    CREATED,
    DELTA,
    NORMAL_STATUSES,
    PAUSED,
    START,
    STOP,
    UPDATE,
    count_echoed,
)
from guardmw.events import CallDelta, Ending, Event, Finish
from guardmw.request import Request
from guardmw.wire.framing import Frame, encode_event
from guardmw.wire.jsonio import JSON, as_object, as_objects, as_text, decode_arguments, without

USAGE_KEYS = ("total_input_tokens", "total_output_tokens", "total_tokens")
_IDENTITY = ("id", "model", "agent", "created", "environment_id")
_LISTS = {"model_output": "content", "thought": "summary"}  # the member that a step's deltas add to
_TOKEN = "continuation_token"  # with one, the SDKs ask for the rest of a reply


def error_members(code: str, message: str, details: JSON | None) -> JSON:
    return {"error": {"code": code, "message": message}} | ({DETAILS_KEY: details} if details else {})


class InteractionsBuilder(IndexedBuilder):
    """Adds the events around the steps, and both endings. A call goes out whole."""

    start_kind, delta_kind, stop_kind = START, DELTA, STOP
    type_member, body_member, text_type = "event_type", "step", "text"

    def __init__(self, request: Request, parsed: bool) -> None:
        super().__init__(request, {"type": "model_output"}, {"type": "thought"})
        self._parsed = parsed
        self._interaction: JSON = {"id": "", "object": "interaction", "model": request.model or ""}
        self._calls: dict[str, tuple[JSON, str]] = {}  # by id: the step and arguments that the client has had
        self._completed = False

    def note(self, part: Part) -> None:
        interaction = as_object(part.data.get("interaction"))
        self._interaction |= {key: interaction[key] for key in _IDENTITY if key in interaction}
        self._usage = as_object((interaction or part.data).get("usage")) or self._usage

    def _forward_lifecycle(self, part: Part, event: Event | None) -> None:
        changes: JSON = {}
        interaction = as_object(part.data.get("interaction"))
        if part.kind == CREATED:
            if self._is_continued:
                return
            self._started = True
            if interaction.get("steps"):  # the reader has spelled them out
                changes = {"interaction": {**interaction, "steps": []}}
        elif isinstance(event, Finish):
            self._close_all()
            self._completed = True
            changes = {"interaction": self._as_passed(interaction, event, part.event)}
            changes |= {DETAILS_KEY: event.violation.wire_details()} if event.violation else {}
        elif part.kind == DONE_KIND:
            self._close_all()
        elif _TOKEN in part.data and self.rewriting:
            # The checkpoint may lie past a call that is still held, which resuming from there would lose.
            part = Part(part.kind, without(part.data, _TOKEN))
        self.pass_on(part, changes)

    def _as_passed(self, interaction: JSON, finish: Finish, claimed: Event | None) -> JSON:
        """The app's last word on its reply, made to agree with what the client has had."""
        status = interaction.get("status") or "completed"
        if finish.cut and finish.violation:
            status = "incomplete" if status in (*NORMAL_STATUSES, PAUSED) else status
            interaction = {**without(interaction, _TOKEN), "status": status}
        elif isinstance(claimed, Finish) and finish.has_calls != claimed.has_calls:
            interaction = {**interaction, "status": "requires_action" if finish.has_calls else "completed"}
        if self._parsed or "steps" not in interaction:  # a copy of the text would show the calls in it
            return without(interaction, "steps")
        calls, steps = self._call_steps(), as_objects(interaction["steps"])
        echoed = count_echoed(steps)
        passed = [
            calls.pop(as_text(step.get("id")), step if place < echoed else None)
            if step.get("type") == "function_call"
            else step
            for place, step in enumerate(steps)
        ]
        return {**interaction, "steps": [*filter(None, passed), *calls.values()]}

    def _call_steps(self) -> dict[str, JSON]:
        return {id: {**step, "arguments": decode_arguments(text)} for id, (step, text) in self._calls.items()}

    def _emptied(self, block: Block, body: JSON) -> JSON:
        return {**body, "content": []} if block.is_text and body.get("content") else body

    def _reasoning_delta(self, text: str) -> JSON:
        return {"type": "thought_summary", "content": {"type": "text", "text": text}}

    def write_call(self, delta: CallDelta) -> None:
        call, step, id = delta.call, block_of(delta.call, IndexedBlock), self.request.id_for(delta.call)
        members = {"type": "function_call", "id": id, "name": call.tool, "arguments": {}}
        # Gemini refuses a history in which a call lacks its signature, so a stand-in keeps that.
        if (withheld := block_of(call.stands_in_for, IndexedBlock)) and "signature" in withheld.opening[
            "step"
        ]:
            members["signature"] = withheld.opening["step"]["signature"]
        self._calls[id] = self._open_call(call, step, members), delta.arguments
        self.held_bytes += len(delta.arguments)
        of_event, of_delta = (kept.take() for kept in step.unknown) if step and step.unknown else ({}, {})
        piece = {"type": "arguments_delta", "arguments": delta.arguments, **of_delta}
        self.emit(DELTA, index=self._open[call], delta=piece, **of_event)
        self._close_call(call, step)

    def write_keep_alive(self) -> None:
        if self._started and not self._completed:
            self.emit(UPDATE, interaction_id=self._interaction["id"], status="in_progress")

    def write_ending(self, ending: Ending) -> None:
        """Both kinds give a last status, without which a client may resume the stream past the guard."""
        details = ending.details
        if ending.error:
            self.emit("error", **error_members(details["reason"], ending.error, details))
        else:
            if not (self._started or self._indexes):
                self.emit(CREATED, interaction={**self._interaction, "status": "in_progress"})
            self._close_all()
        if not self._completed:
            usage = ending.usage.named(*USAGE_KEYS) if ending.usage else self._usage
            last = {**self._interaction, "status": "failed" if ending.error else "incomplete"}
            self.emit(
                COMPLETED, interaction=last | ({"usage": usage} if usage else {}), **{DETAILS_KEY: details}
            )
        self.pass_on(Part(DONE_KIND, {}, frame=Frame(encode_event(DONE, b"done"))))

    def document(self) -> JSON:
        interaction: JSON = {}
        steps: list[JSON] = []
        calls = self._call_steps()
        for data in self.queued():
            kind = data[self.type_member]
            if kind == COMPLETED:
                interaction = data["interaction"]
            elif kind == START:
                step = data["step"]
                steps.append(calls[step["id"]] if step.get("type") == "function_call" else dict(step))
            elif kind == DELTA and (member := _LISTS.get((step := steps[data["index"]])["type"])):
                step[member] = step.get(member) or []
                step[member].append(data["delta"] if member == "content" else data["delta"]["content"])
        return {**interaction, "steps": steps}
