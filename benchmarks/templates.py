"""Has each chat template in a folder write hard values, and reads them back with the best format."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from guardmw.cli.detect.ranking import rank
from guardmw.cli.detect.sources import load_template
from guardmw.cli.detect.template import offers_tools, render_probes

ALL, SOME, NO_CALLS, NO_TOOLS, BROKEN = (
    "write calls that all read back",
    "write calls of which some are misread",
    "offer tools and write no call",
    "have no tools",
    "cannot be rendered as a chat",
)


def check(path, verbose):
    try:
        prompt, evidence = render_probes(load_template(str(path)))
    except ValueError as error:
        return BROKEN, str(error)
    if not evidence:
        return NO_CALLS if offers_tools(prompt) else NO_TOOLS, ""
    best = rank(evidence, path.name)[0]
    lines = [f"{best.format.name} {best.right}/{len(best.readings)}"]
    for name in best.misread if verbose else ():
        lines.append(
            f"    {name}: {best.evidence.samples[name].text!r}\n      as {best.readings[name].calls}"
        )
    return SOME if best.misread else ALL, "\n".join(
        lines
    ) if verbose else f"{lines[0]}  {'; '.join(best.misread)}"


def main():
    options = argparse.ArgumentParser("python -m benchmarks.templates", description=__doc__)
    options.add_argument("folder", type=Path, help="searched for *.jinja, at any depth")
    options.add_argument("--verbose", action="store_true", help="show each probe that is misread")
    given, counts = options.parse_args(), Counter()
    if not (paths := sorted(given.folder.rglob("*.jinja"))):
        sys.exit(f"There is no *.jinja in {given.folder}.")
    for path in paths:
        outcome, detail = check(path, given.verbose)
        counts[outcome] += 1
        print(f"{path.stem:52}{detail or outcome}".rstrip(), flush=True)
    print(
        f"\nOf {len(paths)} templates:",
        *(f"{n:5} {outcome}" for outcome, n in counts.most_common()),
        sep="\n",
    )


if __name__ == "__main__":
    main()
