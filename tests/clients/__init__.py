"""Real SDKs and agent frameworks against a guarded model on loopback."""

import os

# Before the frameworks are imported: no trace may leave the machine, whatever the environment says.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
)
