"""vLLM's API server without a GPU: `python -m tests.vllm.server JOURNAL [vLLM's flags]`.

Routes, templates, parsers, logging and the loading of middleware are all vLLM's own.
"""

import dataclasses
import sys
from pathlib import Path

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.launchers.api_server import entry
from vllm.model_executor.models import registry
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor

from tests.vllm.engine import ScriptedEngine


def config_without_a_device(arguments, **_):
    return VllmConfig(
        model_config=arguments.create_model_config(),
        logging_config=arguments.create_logging_config(),
        structured_outputs_config=arguments.create_structured_outputs_config(),
    )


def describe_a_text_model(_):
    """vLLM would import the model's class to learn this, and that needs its kernels."""
    nothing = {field.name: False for field in dataclasses.fields(registry._ModelInfo)}
    return dataclasses.replace(
        registry._ModelInfo(**nothing),
        architecture="LlamaForCausalLM",
        attn_type="decoder",
        is_text_generation_model=True,
    )


def main():
    journal = Path(sys.argv.pop(1))
    EngineArgs.create_engine_config = config_without_a_device
    registry._LazyRegisteredModel.inspect_model_cls = describe_a_text_model
    Executor.get_class = lambda _: Executor
    EngineCoreClient.make_async_mp_client = lambda renderer, **_: ScriptedEngine(renderer.tokenizer, journal)
    entry.main()


if __name__ == "__main__":
    main()
