"""Finds the format from a chat template."""

from contextlib import suppress

from guardmw.cli.detect.finding import Finding
from guardmw.cli.detect.ranking import BUILT_IN, Fit, opens_reasoning, rank
from guardmw.cli.detect.rendering import render_probes
from guardmw.cli.detect.sources import load_template
from guardmw.settings.formats import format_of_checkpoint

_ASK_A_SERVER = "Ask a server that runs the model: guardmw detect --upstream URL --model NAME"


def detect_from_template(source: str) -> Finding:
    """Raises ValueError if there is no template, or if it cannot be rendered."""
    rendered, formats = render_probes(load_template(source)), list(BUILT_IN)
    with suppress(ValueError):
        formats.append(format_of_checkpoint(source))
    if not rendered.evidence:
        habit = "offers tools but never writes a call" if rendered.offers_tools else "has no tools or calls"
        return Finding(notes=[f"The template {habit}.", _ASK_A_SERVER])
    best, *others = rank(rendered.evidence, source, formats)
    if 2 * best.right < len(best.readings):
        example = next(iter(best.evidence.samples.values())).text.strip()[:200]
        return Finding(notes=[f"No format reads the template's calls, such as: {example}", _ASK_A_SERVER])
    return _describe(best, others)


def _describe(best: Fit, others: list[Fit]) -> Finding:
    name, count = best.format.name, len(best.readings)
    finding = Finding(
        {"format": name}, [f"{name} reads back {best.right} of the template's {count} probe calls."]
    )
    if opens_reasoning(best.format, best.evidence.prompt):
        finding.settings["starts_in_reasoning"] = "true"
        finding.notes.append("The prompt opens a think block, unless a request turns thinking off.")
    if equals := dict.fromkeys(fit.format.name for fit in others if fit.rank == best.rank).keys() - {name}:
        finding.notes.append(f"These read them just as well: {', '.join(sorted(equals))}.")
    if other := _asked_for(best):
        finding.warnings.append(f"The template's calls have no marker, yet its prompt asks for {other}'s.")
    if best.misread:
        finding.warnings.append(f"{name} misreads the probes with {'; '.join(best.misread)}.")
    return finding


def _asked_for(best: Fit) -> str | None:
    """A template may show earlier calls in one way, and tell the model to write them in another."""
    own = {marker for form in best.format.forms for marker in form.triggers}
    text = next(iter(best.evidence.samples.values())).text
    if best.format.always_splits or any(marker in text for marker in own):
        return None
    for format in BUILT_IN:
        markers = {marker for form in format.forms if not form.needs_declared for marker in form.triggers}
        if any(marker in best.evidence.prompt for marker in markers - own):
            return format.name
    return None
