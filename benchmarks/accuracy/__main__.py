"""How many of nine real models' replies give the right calls, through our parsers and those of the peers."""

import argparse
from importlib.metadata import version
from pathlib import Path

from benchmarks import bfcl
from benchmarks.accuracy import chart
from benchmarks.accuracy.replies import MODELS, SNAPSHOT, load_replies
from benchmarks.accuracy.scores import score_guardmw
from benchmarks.peers.importing import importing_peers

CHART = Path(__file__).parents[2] / "docs" / "accuracy.svg"
PROJECTS = DEFAULT, ALL_REPAIRS, VLLM, SGLANG = "guardmw", "with REPAIR=on", "vLLM", "SGLang"
NO_REPAIR = "with REPAIR=off"  # only to find what repair spoils
ROW = "{:28} {:>7} {:>8} {:>15} {:>6} {:>7}  {}"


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
    right = {project: sum(len(scores[model][project].right) for model in models) for project in PROJECTS}
    print(ROW.format(title, *(f"{count:,}" for count in (total, *right.values())), note).rstrip(), flush=True)
    return {project: count / total for project, count in right.items()}


def main():
    options = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    options.add_argument("checkout", type=Path, help=f"of HuanzhiMao/BFCL-Result, with its folder {SNAPSHOT}")
    options.add_argument("--chart", type=Path, default=CHART, help="where to draw it (docs/accuracy.svg)")
    given = options.parse_args()
    questions = bfcl.load_questions()
    try:
        replies = {model: load_replies(given.checkout, model, questions) for model in MODELS}
    except OSError as error:
        options.error(f"cannot read {error.filename}: {error.strerror}")

    peers = f"vLLM {version('vllm')} and SGLang {version('sglang')}"
    print(f"Replies that give the right calls, beside the best parsers of {peers}.")
    print("The data is the Berkeley Function Calling Leaderboard's, but these are not its scores.\n")
    print(ROW.format("model", "replies", *PROJECTS, "vLLM's parser; SGLang's"), flush=True)
    scores, shares = {}, {}
    for model in MODELS:
        scores[model] = score_model(model, replies[model])
        note = "; ".join(parser_note(scores[model][peer]) for peer in (VLLM, SGLANG))
        shares[model.title] = report(model.title, [model], replies, scores, note)
    read_by_all = [model for model in MODELS if all(score.parser for score in scores[model].values())]
    for title, models in ((f"The {len(read_by_all)} that all can read", read_by_all), ("All models", MODELS)):
        if models:
            shares[title] = report(title, models, replies, scores)

    subtitle = f"Real models' replies to BFCL's questions, beside the best parsers of {peers}."
    given.chart.write_text(chart.render("Replies that give the right tool calls", subtitle, shares), "utf-8")
    print(f"\nWrote {given.chart}")
    spoiled = [
        f"{model.title}: {question}"
        for model in MODELS
        for question in sorted(scores[model][NO_REPAIR].right - scores[model][ALL_REPAIRS].right)
    ]
    print(
        f"Of the replies that are right without repair, {len(spoiled)} are wrong with it.", *spoiled, sep="\n"
    )


if __name__ == "__main__":
    main()
