"""How many of real models' replies give the right calls, through our parsers and those of the peers."""

import argparse
from importlib.metadata import version
from pathlib import Path

from benchmarks import bfcl
from benchmarks.accuracy import chart
from benchmarks.accuracy.replies import SOURCES, load_replies
from benchmarks.accuracy.scores import score_guardmw
from benchmarks.peers.importing import importing_peers

DOCS = Path(__file__).parents[2] / "docs"
PROJECTS = DEFAULT, ALL_REPAIRS, VLLM, SGLANG = "guardmw", "with REPAIR=on", "vLLM", "SGLang"
NO_REPAIR = "REPAIR=off"  # which the chart leaves out
COLUMNS = NO_REPAIR, *PROJECTS
ROW = "{:28} {:>7} {:>11} {:>8} {:>15} {:>6} {:>7}  {}"


def score_model(model, replies):
    with importing_peers("bench-accuracy"):
        from benchmarks.accuracy.peers import score_peer
    return {
        DEFAULT: score_guardmw(model, replies, repair="syntax,types,names"),
        ALL_REPAIRS: score_guardmw(model, replies, repair="on"),
        NO_REPAIR: score_guardmw(model, replies, repair="off"),
        VLLM: score_peer(VLLM, replies),
        SGLANG: score_peer(SGLANG, replies),
    }


def parser_note(score):
    if score.parser is None:
        return "none reads this form"
    return f"{score.parser} (stopped on {score.stopped})" if score.stopped else score.parser


def report(title, models, replies, scores, note=""):
    """Prints one row, and returns each project's share of right answers."""
    total = sum(len(replies[model]) for model in models)
    right = {project: sum(len(scores[model][project].right) for model in models) for project in COLUMNS}
    print(ROW.format(title, *(f"{count:,}" for count in (total, *right.values())), note).rstrip(), flush=True)
    return {project: right[project] / total for project in PROJECTS}


def compare(source, replies, path):
    peers = f"vLLM {version('vllm')} and SGLang {version('sglang')}"
    print(f"Replies of {source.year} that give the right calls, beside the best parsers of {peers}.")
    print("The data is the Berkeley Function Calling Leaderboard's, but these are not its scores.\n")
    print(ROW.format("model", "replies", *COLUMNS, "vLLM's parser; SGLang's"), flush=True)
    scores, shares = {}, {}
    for model in source.models:
        scores[model] = score_model(model, replies[model])
        note = "; ".join(parser_note(scores[model][peer]) for peer in (VLLM, SGLANG))
        shares[model.title] = report(model.title, [model], replies, scores, note)
    read_by_all = [model for model in source.models if all(score.parser for score in scores[model].values())]
    for title, models in (
        (f"The {len(read_by_all)} that all can read", read_by_all),
        ("All models", source.models),
    ):
        if models:
            shares[title] = report(title, models, replies, scores)

    subtitle = f"Replies of {source.year} to BFCL's questions, beside the best parsers of {peers}."
    path.write_text(chart.render("Replies that give the right tool calls", subtitle, shares), "utf-8")
    print(f"\nWrote {path}")
    spoiled = [
        f"{model.title}: {question}"
        for model in source.models
        for question in sorted(scores[model][NO_REPAIR].right - scores[model][ALL_REPAIRS].right)
    ]
    print(
        f"Of the replies that are right without repair, {len(spoiled)} are wrong with it.", *spoiled, sep="\n"
    )


def main():
    options = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    known = " or of ".join(source.repository for source in SOURCES)
    options.add_argument("checkouts", nargs="+", type=Path, metavar="CHECKOUT", help=f"of {known}")
    options.add_argument("--charts", type=Path, default=DOCS, help="the folder to draw in (docs)")
    given, runs = options.parse_args(), []
    for checkout in given.checkouts:
        source = next((source for source in SOURCES if (checkout / source.folder).is_dir()), None)
        if source is None:
            options.error(f"{checkout} is not a checkout of {known}")
        questions = bfcl.load_questions(source.categories.values())
        try:
            runs.append(
                (source, {one: load_replies(checkout, source, one, questions) for one in source.models})
            )
        except OSError as error:
            options.error(f"cannot read {error.filename}: {error.strerror}")
    for source, replies in runs:
        compare(source, replies, given.charts / source.chart)


if __name__ == "__main__":
    main()
