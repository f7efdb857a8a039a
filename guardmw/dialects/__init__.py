"""The wire dialects. Only this package knows the names of fields."""

from guardmw.dialects.base import Dialect
from guardmw.dialects.chat import Chat
from guardmw.dialects.completions import Completions
from guardmw.dialects.messages import Messages
from guardmw.dialects.responses import Responses
from guardmw.dialects.text import PlainText

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for dialect in (Chat(), Completions(), Responses(), Messages(), PlainText())
}
