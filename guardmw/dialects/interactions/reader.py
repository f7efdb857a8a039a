"""Reads an Interactions reply, whose blocks are called steps."""

from guardmw.dialects.base import Binding
from guardmw.dialects.blocks.reader import CLOSING, IN_ORDER, OPENING, BlockCall, IndexedBlock, IndexedReader
from guardmw.events import (
    Activity,
    AppError,
    ArgumentsDelta,
    Finish,
    ReasoningDelta,
    StreamEnd,
)
from guardmw.wire.jsonio import JSON, as_arguments, as_index, as_object, as_objects, as_text

CREATED, UPDATE, COMPLETED = "interaction.created", "interaction.status_update", "interaction.completed"
START, DELTA, STOP = "step.start", "step.delta", "step.stop"
NORMAL_STATUSES = ("completed", "requires_action", "idle")  # any other may have cut a call
PAUSED = "requires_continuation"  # the SDKs ask for the rest by themselves
_INPUTS = ("user_input", "function_result")


def count_echoed(steps: list[JSON]) -> int:
    """How many of an interaction's first steps only repeat the conversation that was sent."""
    inputs = (place for place, step in enumerate(steps, 1) if step.get("type") in _INPUTS)
    return max(inputs, default=0)


def _is_output(step: JSON) -> bool:
    """Whether the step shows that the model went on. A bare signature or an empty text does not."""
    if step.get("type") not in ("thought", "model_output"):
        return True
    contents = as_objects(step.get("summary") or step.get("content"))
    return any(content.get("text") != "" for content in contents)


class InteractionsReader(IndexedReader):
    """Follows the app's steps by their index."""

    type_member = "event_type"
    # Without UPDATE, which the API's first schema has too. A reply in that schema is reported as unguarded.
    kinds = frozenset({CREATED, COMPLETED, START, DELTA, STOP, "error"})
    delta_members = ("type", "arguments", "name", "id")

    def __init__(self, streamed: bool) -> None:
        super().__init__(streamed)
        self._calls: dict[str | None, IndexedBlock] = {}  # by id
        self._has_run_tool = False
        self._has_thought = False

    def binding(self) -> Binding | None:
        """A thought must come back with its signature, which is the last of it."""
        if self._has_run_tool:
            return Binding.SERVER_TOOL
        return Binding.SIGNED_REASONING if self._has_thought and self._streamed else None

    def read_event(self, kind: str, data: JSON) -> None:
        index = as_index(data.get("index"))
        if kind == DELTA:
            self._read_delta(data, index)
        elif kind == START:
            self._start(data, index)
        elif kind == STOP:
            self._stop(data, self._blocks.get(index))
        elif kind == CREATED:
            self.add(kind, data)
            self._read_steps(as_object(data.get("interaction")))
        elif kind == COMPLETED:
            self._complete(data)
        elif kind == "error":
            self.add_after_guard(kind, data, event=AppError(raises=False))
        elif kind == UPDATE and data.get("status") == "in_progress":
            self.add(kind, data)
        else:
            begins = kind == UPDATE and data.get("status") in NORMAL_STATUSES
            self.add_after_guard(kind, data, event=Activity(begins=begins))

    def read_document(self, document: JSON) -> bool:
        has_steps = isinstance(document.get("steps"), list) and "status" in document
        if not (has_steps or (document.get("object") == "interaction" and "outputs" not in document)):
            return False
        self._complete({"interaction": document})
        self.events.append(StreamEnd())
        return True

    def _complete(self, data: JSON) -> None:
        interaction = as_object(data.get("interaction"))
        self._read_steps(interaction)
        self._close_calls()
        status = as_text(interaction.get("status")) or "completed"
        cut = status not in NORMAL_STATUSES
        finish = Finish(0, cut, bool(self._calls), is_refusal=cut and status not in ("incomplete", PAUSED))
        self.add_after_guard(COMPLETED, data, event=finish)

    def _read_steps(self, interaction: JSON) -> None:
        """Read the steps that came whole, except those that have been streamed."""
        steps, streamed, known = as_objects(interaction.get("steps")), len(self._blocks), dict(self._calls)
        ends_in_cut = (interaction.get("status") or "completed") not in (*NORMAL_STATUSES, PAUSED)
        last = max((place for place, body in enumerate(steps) if _is_output(body)), default=0)
        echoed = count_echoed(steps) if self._streamed else 0  # an old call must not be streamed as a new one
        for place, body in enumerate(steps):
            is_call = body.get("type") == "function_call"
            step = known.get(as_text(body.get("id")) or None) if is_call else None
            if step is None and place >= echoed + (0 if is_call else streamed):
                step = self._start({"index": None, "step": body}, len(self._blocks))
                if not is_call:
                    self._stop({}, step)
            if step and step.call and not step.has_arguments:
                step.opening_arguments = as_arguments(body.get("arguments") or None)
                self._unclosed_calls[step] = step.call
                # A server closes the JSON of a call that it cut, so only the status shows that.
                self._close_call(step, cut=ends_in_cut and place == last, is_proven=True)

    def _start(self, data: JSON, index: int | None) -> IndexedBlock:
        self.count_record()
        body = as_object(data.get("step"))
        kind = as_text(body.get("type"))
        step = self._blocks[index] = IndexedBlock(data, is_text=kind == "model_output")
        if kind == "function_call":
            call = BlockCall(0, as_text(body.get("name")), as_text(body.get("id")) or None)
            self._calls[call.id] = step
            self._open_call(step, call, body.get("arguments"))
        elif step.is_text:
            self.add(START, data, OPENING, step)
            for content in as_objects(body.get("content")):
                self._read_delta({"index": index, "delta": content}, index)
        else:
            summary = "".join(as_text(content.get("text")) for content in as_objects(body.get("summary")))
            work = Activity(text=summary, begins=True, is_answer=kind.endswith("_call"))
            self.add_after_guard(START, data, step, work)
            self._has_run_tool |= work.is_answer
            self._has_thought |= kind == "thought"
            self.events += [ReasoningDelta(0, "")] if kind == "thought" else []
        return step

    def _read_delta(self, data: JSON, index: int | None) -> None:
        delta, step = as_object(data.get("delta")), self._blocks.get(index)
        kind = delta.get("type")
        if kind == "text":
            if step is None or not step.is_text:
                step = self._start({"index": index, "step": {"type": "model_output"}}, index)
            self.add_text(DELTA, data, step, delta.get("text"))
        elif kind in ("arguments_delta", "function_call") and (step is None or step.is_text or step.call):
            if step is None or step.call is None:
                step = self._start({"index": index, "step": {"type": "function_call"}}, index)
            self._keep_unknown(step, data, delta)
            if step.call and (arguments := as_arguments(delta.get("arguments"))):
                step.has_arguments = True
                self.events.append(ArgumentsDelta(step.call, arguments))
        elif kind == "thought_summary" and (text := as_text(as_object(delta.get("content")).get("text"))):
            self.add_after_guard(DELTA, data, step, ReasoningDelta(0, text))
        else:
            self.add_after_guard(DELTA, data, step)

    def _stop(self, data: JSON, step: IndexedBlock | None) -> None:
        if step:
            self._close_call(step)
        self.add(STOP, data, CLOSING if step and step.is_text else IN_ORDER, step)
