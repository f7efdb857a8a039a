"""Prints figures as Markdown tables, and notes whether any has missed its target."""

import sys

NOISE = 0.1  # a timed figure differs by this much from one run to the next


def require(condition, complaint):
    if not condition:
        sys.exit(f"Wrong output: {complaint}")


class Tables:
    """Leaving the `with` block ends the program with a failure, if a figure is clearly past its target."""

    def __init__(self):
        self._missed = 0

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if self._missed and not kind:
            sys.exit("A target was missed by more than noise explains. Each miss is in bold.")

    def header(self, *cells):
        print()
        self.row(*cells)
        print("|---" * len(cells) + "|")

    def row(self, *cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def judged(self, figure, at_most, form=".2f", noise=NOISE):
        """The cells of a figure and of its target, which may be None."""
        if at_most is None:
            return format(figure, form), ""
        self._missed += figure > at_most * (1 + noise)
        return f"**{figure:{form}}**" if figure > at_most else format(figure, form), f"{at_most:,g}"
