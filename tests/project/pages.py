"""Reading the docs."""

import re


def text_of(page):
    return page.read_text(encoding="utf-8")


def snippets_of(page):
    return re.findall(r"```python\n(.*?)```", text_of(page), re.DOTALL)
