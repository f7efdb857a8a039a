"""Compares what a client gets through the guard with what was recorded."""

import random
import re
from dataclasses import dataclass

from benchmarks.traffic import wire
from benchmarks.traffic.reading import NORMAL_STOPS, read

HARM = {
    "crash": "The guard raised",
    "record": "The guard tripped or wrote a log record",
    "status": "The status changed",
    "bytes": "A reply without a call changed",
    "calls": "A client would read other calls",
    "text": "A client would read other text",
    "ending": "A client would read another ending",
    "chunking": "The result depends on the chunking",
}
APART = {
    "cut": "The recording itself is cut or garbled inside a call",
    "parsed": "Text became calls or reasoning, as your settings ask",
    "unguarded": "The guard does not watch this path; see GUARDMW_ROUTES and GUARDMW_ENABLED",
}
RECORD_FIELDS = ("reason", "limit", "seen", "tool", "cause", "detail", "hint")
MOST_SLICES = 1000  # so that a long reply takes no longer than a short one


@dataclass(frozen=True)
class Finding:
    """`kind` is a key of HARM or of APART."""

    kind: str
    detail: str


async def examine(player, exchange, parses_text=False):
    """The findings of one exchange. With `parses_text`, the settings ask the guard to take text apart."""
    outcome = await player.outcome(exchange, wire.events(exchange.response))
    if outcome.error:
        return [Finding("crash", repr(outcome.error))]
    findings = list(_compare(exchange, outcome, parses_text))
    if not any(finding.kind in HARM for finding in findings):
        findings += await _try_chunkings(player, exchange, outcome)
    return findings


def _compare(exchange, outcome, parses_text):
    recorded = read(exchange.response)
    logged = "; ".join(map(_describe, outcome.records))
    if recorded.broken_calls() or (parses_text and _is_cut_in_text(recorded, outcome)):
        yield Finding("cut", logged or "nothing was logged")
        return
    if logged:
        yield Finding("record", logged)
    if outcome.status != exchange.status:
        yield Finding("status", f"{exchange.status} became {outcome.status}")
    if outcome.body == exchange.response or outcome.status != exchange.status:
        return
    guarded = read(outcome.body)
    if parses_text and _was_parsed(recorded, guarded):
        names = [call.name for call in guarded.calls]
        yield Finding("parsed", f"calls to {', '.join(names)}" if names else "reasoning")
    elif recorded.calls:
        yield from _compare_calls(recorded, guarded)
        yield from _compare_text(recorded, guarded)
    else:
        yield Finding("bytes", _first_difference(exchange.response, outcome.body))
        return
    yield from _compare_endings(recorded, guarded)


def _describe(record):
    values = {name: getattr(record, name, None) for name in RECORD_FIELDS}
    pairs = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    if getattr(record, "enforced", None) is False:
        pairs.append("(shadowed)")
    return " ".join([record.getMessage().partition(" ")[0], *pairs])


def _is_cut_in_text(recorded, outcome):
    """Only the guard reads calls in text, so its word counts if the recording did stop early."""
    reasons = [getattr(record, "reason", None) for record in outcome.records]
    return reasons == ["incomplete_call"] and not all(map(recorded.stopped_normally, recorded.text))


def _was_parsed(recorded, guarded):
    """Whether calls or reasoning were added, all that was added comes from the text, and no call was lost."""
    before, after = _calls(recorded.calls), _calls(guarded.calls)
    said = {choice: recorded.reasoning[choice] + recorded.text[choice] for choice in list(recorded.text)}
    added = [(choice, name) for choice, name, value in after if (choice, name, value) not in before]
    return (
        (bool(added) or _filled(guarded.reasoning) != _filled(recorded.reasoning))
        and all(call in after for call in before)
        and all(name in said.get(choice, "") for choice, name in added)
        and all(
            _is_subsequence(text, said.get(choice, ""))
            for choice, text in [*guarded.text.items(), *guarded.reasoning.items()]
        )
    )


def _is_subsequence(part, whole):
    rest = iter(whole)
    return all(character in rest for character in part)


def _calls(calls):
    return [(call.choice, call.name, call.value) for call in calls]


def _compare_calls(recorded, guarded):
    # A Responses stream may end without repeating its calls, and the guard may then fill them in.
    views = [(recorded.calls, guarded.calls)]
    views += [(recorded.final_calls, guarded.final_calls)] if recorded.final_calls else []
    for before, after in views:
        if _calls(before) != _calls(after):
            shown = [", ".join(f"{call.name}({call.value!r})" for call in calls) for calls in (before, after)]
            yield Finding("calls", _first_difference(*shown))
            return
        for old, new in zip(before, after, strict=True):
            for key, value in old.members.items():
                if value != (got := new.members.get(key)):
                    yield Finding("calls", f"{key!r} of {old.name}: {value!r:.60} became {got!r:.60}")
    # A call with no id, or with that of another, rightly gets a new one.
    ids = [call.id for call in recorded.calls]
    for old, call in zip(ids, guarded.calls, strict=True):
        if old and old != call.id and ids.count(old) == 1:
            yield Finding("calls", f"the id {old!r} became {call.id!r}")
    if recorded.order and recorded.order != guarded.order:
        yield Finding("calls", f"the order {recorded.order} became {guarded.order}")


def _filled(texts):
    return {choice: text for choice, text in texts.items() if text}


def _compare_text(recorded, guarded):
    for before, after in ((recorded.text, guarded.text), (recorded.reasoning, guarded.reasoning)):
        for choice in sorted({*before, *after}):
            if before[choice] != after[choice]:
                yield Finding("text", _first_difference(before[choice], after[choice]))


def _compare_endings(recorded, guarded):
    for choice, before in recorded.stops.items():
        after = guarded.stops.get(choice)
        if before != after and not (before in NORMAL_STOPS and after in ("tool_calls", "tool_use")):
            yield Finding("ending", f"the stop reason {before!r} became {after!r}")
    if recorded.usage and recorded.usage != guarded.usage:
        yield Finding("ending", f"usage: {_first_difference(str(recorded.usage), str(guarded.usage))}")
    if recorded.error != guarded.error:
        yield Finding("ending", f"the error {recorded.error!r:.80} became {guarded.error!r:.80}")


async def _try_chunkings(player, exchange, by_event):
    body = exchange.response
    expected = _without_fresh_values(by_event.body, body)
    most = max(8, 2 * len(body) // MOST_SLICES)
    for name, chunks in [
        ("in one piece", [body]),
        (f"in slices of up to {most} bytes", _slices(body, most)),
        (f"in slices of up to {most * 40} bytes", _slices(body, most * 40)),
    ]:
        outcome = await player.outcome(exchange, chunks)
        got = _without_fresh_values(outcome.body, body)
        if outcome.error:
            return [Finding("crash", f"{name}: {outcome.error!r}")]
        if got != expected:
            return [Finding("chunking", f"{name}: {_first_difference(expected, got)}")]
        if _summary(outcome) != _summary(by_event):
            return [Finding("chunking", f"{name}: {_summary(by_event)} became {_summary(outcome)}")]
    return []


def _summary(outcome):
    """The status and the trips. Other records may be written only once, so a second play cannot match."""
    return outcome.status, [record.reason for record in outcome.records if hasattr(record, "reason")]


def _slices(body, most):
    sizes, slices, start = random.Random(0), [], 0
    while start < len(body):
        end = start + sizes.randint(1, most)
        slices.append(body[start:end])
        start = end
    return slices


def _without_fresh_values(output, recorded):
    """Masks the ids and timestamps that the guard made, which differ from one play to the next."""
    if output == recorded:
        return output
    fresh = re.compile(rb"[0-9a-f]{10,}")
    known = set(fresh.findall(recorded))
    return fresh.sub(lambda match: match[0] if match[0] in known else b"*", output)


def _first_difference(before, after):
    shorter = min(len(before), len(after))
    at = next((at for at in range(shorter) if before[at] != after[at]), shorter)
    window = slice(max(0, at - 20), at + 40)
    return f"at {at}, {before[window]!r} became {after[window]!r}"
