"""LiteLLM's proxy with the guard inside it.

CONFIG_FILE_PATH=litellm.yaml uvicorn examples.litellm_proxy:app --port 4000
"""

from litellm.proxy.proxy_server import app

from guardmw import GuardMiddleware

app.add_middleware(GuardMiddleware)
