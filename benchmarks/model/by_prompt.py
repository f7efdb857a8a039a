"""The right calls of a real model whose template ignores tools, under BACKEND=prompt."""

from benchmarks.model.__main__ import main

WAYS = {
    "the model's card": {},  # the server adds the prompt that the model was trained with
    "BACKEND=prompt": {"backend": "prompt"},
    "and RETRIES=2": {"backend": "prompt", "retries": 2},
}

if __name__ == "__main__":
    main("python -m benchmarks.model.by_prompt", __doc__, WAYS, questions=16)
