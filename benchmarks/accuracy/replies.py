"""Models' own replies to the questions, from a checkout of HuanzhiMao/BFCL-Result."""

from dataclasses import dataclass

from benchmarks import bfcl

# Later snapshots have other file names, and replies that are already parsed.
SNAPSHOT = "2024-08-11"
# Each category's name in that snapshot, and its name today.
CATEGORIES = {
    "simple": "simple_python",
    "multiple_function": "multiple",
    "parallel_function": "parallel",
    "parallel_multiple_function": "parallel_multiple",
}
# BFCL took the dots out of tools' names before it asked the models that write these formats.
DOTLESS_FORMATS = ("hermes", "granite-20b-fc")


@dataclass(frozen=True)
class Model:
    title: str
    folder: str
    format: str


MODELS = (
    Model("Hermes 2 Pro Mistral 7B", "NousResearch_Hermes-2-Pro-Mistral-7B", "hermes"),
    Model("Hermes 2 Pro Llama 3 8B", "NousResearch_Hermes-2-Pro-Llama-3-8B", "hermes"),
    Model("Hermes 2 Theta Llama 3 8B", "NousResearch_Hermes-2-Theta-Llama-3-8B", "hermes"),
    Model("Hermes 2 Pro Llama 3 70B", "NousResearch_Hermes-2-Pro-Llama-3-70B", "hermes"),
    Model("xLAM 1B", "Salesforce_xLAM-1b-fc-r", "xlam"),
    Model("xLAM 7B", "Salesforce_xLAM-7b-fc-r", "xlam"),
    Model("Granite 20B", "ibm-granite_granite-20b-functioncalling", "granite-20b-fc"),
    Model("Llama 3 8B", "meta-llama_Meta-Llama-3-8B-Instruct", "pythonic"),
    Model("Llama 3 70B", "meta-llama_Meta-Llama-3-70B-Instruct", "pythonic"),
)


@dataclass(frozen=True)
class Reply:
    question: bfcl.Question  # with its tools named as the model saw them
    text: str


def load_replies(checkout, model, questions):
    folder, replies = checkout / SNAPSHOT / "result" / model.folder, []
    for then, now in CATEGORIES.items():
        for row in bfcl.read_rows(folder / f"gorilla_openfunctions_v1_test_{then}_result.json"):
            question = questions[row["id"].replace(then, now)]
            if model.format in DOTLESS_FORMATS:
                question = question.renamed(bfcl.without_dots)
            replies.append(Reply(question, row["result"]))
    return replies
