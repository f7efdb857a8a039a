"""A format by its name, or from the checkpoint that describes it."""

from functools import cache

from guardmw import checkpoints
from guardmw.parsers.registry import FROM_CHECKPOINT, find_format
from guardmw.parsers.response_template import format_from_template
from guardmw.parsers.rows import Format

# Stands for a bare `hf` until TOKENIZER, which names the checkpoint, has been read.
OF_THE_TOKENIZER = Format("hf")


def names_a_checkpoint(name: str) -> bool:
    """As `hf` and `hf:/models/tide` do."""
    return name.partition(":")[0].strip().lower() in FROM_CHECKPOINT


def load_format(name: str) -> Format:
    """Raises ValueError."""
    source = name.partition(":")[2].strip()
    return format_of_checkpoint(source) if source and names_a_checkpoint(name) else find_format(name)


@cache
def format_of_checkpoint(source: str) -> Format:
    """`source` is a model's folder, a file in that, or a repository on the Hub."""
    path = checkpoints.local_path(source)
    if path.is_file():
        file = path.with_name(checkpoints.CONFIG) if path.name == "tokenizer.json" else path
    else:
        is_local = path.is_dir() or source.startswith(("/", ".", "~"))
        repository = checkpoints.HUB_PREFIX + source.removeprefix(checkpoints.HUB_PREFIX)
        found = checkpoints.find_file(source if is_local else repository, checkpoints.CONFIG)
        if found is None:
            raise ValueError(f"{source} has no {checkpoints.CONFIG}")
        file = found
    advice = "`guardmw detect` may find a built-in format that fits"
    if (template := checkpoints.read_json(file).get("response_template")) is None:
        raise ValueError(f"{source} has no response_template; {advice}")
    try:
        return format_from_template(f"hf:{source}", template)
    except ValueError as error:
        raise ValueError(f"cannot follow the response_template of {source}: {error}; {advice}") from None
