"""What a request says to a vLLM whose flags cannot be seen."""

from guardmw.dialects.base import Dialect
from guardmw.dialects.body import RequestBody
from guardmw.dialects.tools import as_chat_tools
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_object

NO_PARSER = "enable-auto-tool-choice"  # in its refusal of a request with tools, if it has no tool parser


def before_refusal(dialect: Dialect, bypass: JSON, has_plain_markers: bool) -> JSON:
    """The part of `bypass` that keeps special tokens in the text, if vLLM may never refuse the request.

    With no parser, vLLM still takes any request to Responses, and any to a model with Mistral's tokenizer.
    """
    is_needed = dialect.name == "responses" or not has_plain_markers
    return {name: value for name, value in bypass.items() if is_needed and name == "skip_special_tokens"}


def after_refusal(dialect: Dialect, body: RequestBody, request: Request) -> JSON:
    """The template gets the tools this way even under `--exclude-tools-when-tool-choice-none`."""
    variables = {"tools": as_chat_tools(request.tools), **as_object(body.option("chat_template_kwargs"))}
    return dialect.bypass_vllm_parser(body) | {"chat_template_kwargs": variables}
