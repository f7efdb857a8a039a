"""Models' own replies to the questions, from checkouts of the repositories that publish them."""

from dataclasses import dataclass

from benchmarks import bfcl


@dataclass(frozen=True)
class Model:
    title: str
    folder: str
    format: str


@dataclass(frozen=True)
class Source:
    year: int
    repository: str
    folder: str  # with a folder for each model
    file: str
    categories: dict[str, str]  # each one's name there, and its name today
    dotless_formats: tuple[str, ...]  # BFCL took the dots out of tools' names before it asked such models
    chart: str
    models: tuple[Model, ...]


SOURCES = (
    Source(
        2024,
        "HuanzhiMao/BFCL-Result",
        "2024-08-11/result",  # later snapshots have replies that are already parsed
        "gorilla_openfunctions_v1_test_{}_result.json",
        {
            "simple": "simple_python",
            "multiple_function": "multiple",
            "parallel_function": "parallel",
            "parallel_multiple_function": "parallel_multiple",
        },
        dotless_formats=("hermes", "granite-20b-fc"),
        chart="accuracy.svg",
        models=(
            Model("Hermes 2 Pro Mistral 7B", "NousResearch_Hermes-2-Pro-Mistral-7B", "hermes"),
            Model("Hermes 2 Pro Llama 3 8B", "NousResearch_Hermes-2-Pro-Llama-3-8B", "hermes"),
            Model("Hermes 2 Theta Llama 3 8B", "NousResearch_Hermes-2-Theta-Llama-3-8B", "hermes"),
            Model("Hermes 2 Pro Llama 3 70B", "NousResearch_Hermes-2-Pro-Llama-3-70B", "hermes"),
            Model("xLAM 1B", "Salesforce_xLAM-1b-fc-r", "xlam"),
            Model("xLAM 7B", "Salesforce_xLAM-7b-fc-r", "xlam"),
            Model("Granite 20B", "ibm-granite_granite-20b-functioncalling", "granite-20b-fc"),
            Model("Llama 3 8B", "meta-llama_Meta-Llama-3-8B-Instruct", "pythonic"),
            Model("Llama 3 70B", "meta-llama_Meta-Llama-3-70B-Instruct", "pythonic"),
        ),
    ),
    Source(
        2025,
        "aaronwu901225main/gorilla at ef6d9b060e",
        "berkeley-function-call-leaderboard/BFCL_ENG_Response&Score/eng_result",
        "BFCL_v3_{}_result.json",
        {name.removesuffix("_python"): name for name in (*bfcl.CATEGORIES, *bfcl.LIVE_CATEGORIES)},
        dotless_formats=(),
        chart="accuracy-2025.svg",
        models=(
            Model("Qwen3 8B", "Qwen_Qwen3-8B-FC", "hermes"),
            Model("Qwen3 8B, prompted", "Qwen_Qwen3-8B", "pythonic"),
            Model("Llama 3.1 8B", "meta-llama_Llama-3.1-8B-Instruct-FC", "llama3_json"),
            Model("Llama 3.1 8B, prompted", "meta-llama_Llama-3.1-8B-Instruct", "pythonic"),
            Model("xLAM 2 8B", "Salesforce_Llama-xLAM-2-8b-fc-r", "xlam"),
            Model("BitAgent 8B", "BitAgent_BitAgent-8B", "pythonic"),
            Model("CoALM 8B", "uiuc-convai_CoALM-8B", "pythonic"),
            Model("ToolACE 2 8B", "Team-ACE_ToolACE-2-8B", "pythonic"),
            Model("watt-tool 8B", "watt-ai_watt-tool-8B", "pythonic"),
        ),
    ),
)


@dataclass(frozen=True)
class Reply:
    question: bfcl.Question  # with its tools named as the model saw them
    text: str


def load_replies(checkout, source, model, questions):
    folder, replies = checkout / source.folder / model.folder, []
    for then, now in source.categories.items():
        for row in bfcl.read_rows(folder / source.file.format(then)):
            question = questions[row["id"].replace(then, now)]
            if model.format in source.dotless_formats:
                question = question.renamed(bfcl.without_dots)
            replies.append(Reply(question, row["result"]))
    return replies
