"""Five coding agents: how each is pointed at a server and started, and what its tools are called."""

import json
from abc import ABC, abstractmethod
from pathlib import Path

from guardmw.testing import Call

PROGRAMS = Path(__file__).parent / "node_modules" / ".bin"
MODEL = "my-model"
NO_REPORTING = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
}


class Agent(ABC):
    title: str
    program: str
    options: tuple[str, ...]  # for one task, with no questions asked; the task follows them
    speaks_gemini = False

    @abstractmethod
    def files(self, url):
        """The text of its settings, by their path in the home folder."""

    @abstractmethod
    def variables(self, url): ...

    @abstractmethod
    def shell(self, command): ...

    @abstractmethod
    def read(self, path): ...

    @abstractmethod
    def write(self, path, text): ...

    @abstractmethod
    def edit(self, path, old, new): ...


class Codex(Agent):
    """With a model that it does not know, Codex does everything in the shell."""

    title = "Codex"
    program = "codex"
    # Its own sandbox cannot start inside the test's namespace.
    options = ("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access")

    def files(self, url):
        lines = [
            f'model = "{MODEL}"',
            'model_provider = "mine"',
            f'model_providers.mine = {{ name = "mine", base_url = "{url}/v1", wire_api = "responses" }}',
            "check_for_update_on_startup = false",
            "analytics.enabled = false",
            "feedback.enabled = false",
            'otel = { exporter = "none", metrics_exporter = "none" }',
        ]
        return {".codex/config.toml": "\n".join(lines)}

    def variables(self, url):
        return {}

    def shell(self, command):
        return Call("exec_command", {"cmd": command})

    def read(self, path):
        return self.shell(f"cat {path}")

    def write(self, path, text):
        return self.shell(f"tee {path} <<'EOF'\n{text}EOF")

    def edit(self, path, old, new):
        return self.shell(f"sed -i 's/{old}/{new}/' {path}")


class OpenCode(Agent):
    title = "opencode"
    program = "opencode"
    options = ("run", "--title", "test")

    def files(self, url):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1"},
            "models": {MODEL: {}},
        }
        settings = {"model": f"mine/{MODEL}", "provider": {"mine": provider}}
        settings |= {"enabled_providers": ["mine"], "share": "disabled", "autoupdate": False}
        return {".config/opencode/opencode.json": json.dumps(settings)}

    def variables(self, url):
        return {
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
            "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
            "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
            "npm_config_offline": "true",
        }

    def shell(self, command):
        return Call("bash", {"command": command})

    def read(self, path):
        return Call("read", {"filePath": path})

    def write(self, path, text):
        return Call("write", {"filePath": path, "content": text})

    def edit(self, path, old, new):
        return Call("edit", {"filePath": path, "oldString": old, "newString": new})


class Pi(Agent):
    title = "pi"
    program = "pi"
    options = ("--provider", "mine", "--model", MODEL, "--print")

    def files(self, url):
        provider = {
            "baseUrl": f"{url}/v1",
            "api": "openai-completions",
            "apiKey": "none",
            "models": [{"id": MODEL}],
        }
        return {".pi/agent/models.json": json.dumps({"providers": {"mine": provider}})}

    def variables(self, url):
        return {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}

    def shell(self, command):
        return Call("bash", {"command": command})

    def read(self, path):
        return Call("read", {"path": path})

    def write(self, path, text):
        return Call("write", {"path": path, "content": text})

    def edit(self, path, old, new):
        return Call("edit", {"path": path, "edits": [{"oldText": old, "newText": new}]})


class GeminiFamily(Agent):
    """Qwen Code is a fork of Gemini CLI, and has kept these tools."""

    def shell(self, command):
        return Call("run_shell_command", {"command": command})

    def read(self, path):
        return Call("read_file", {"file_path": path})

    def write(self, path, text):
        return Call("write_file", {"file_path": path, "content": text})


class GeminiCli(GeminiFamily):
    title = "Gemini CLI"
    program = "gemini"
    options = ("--model", MODEL, "--skip-trust", "--yolo", "--prompt")
    speaks_gemini = True

    def files(self, url):
        settings = {"security": {"auth": {"selectedType": "gemini-api-key"}}}
        return {".gemini/settings.json": json.dumps(settings | NO_REPORTING)}

    def variables(self, url):
        return {"GOOGLE_GEMINI_BASE_URL": url, "GEMINI_API_KEY": "none", "GEMINI_CLI_NO_RELAUNCH": "1"}

    def edit(self, path, old, new):
        arguments = {"file_path": path, "old_string": old, "new_string": new}
        return Call("replace", arguments | {"instruction": "Change the value."})


class QwenCode(GeminiFamily):
    title = "Qwen Code"
    program = "qwen"
    options = ("--auth-type", "openai", "--yolo", "--prompt")

    def files(self, url):
        # Otherwise a second agent asks the same model, in the background, what is worth remembering.
        settings = {"memory": {"enableManagedAutoMemory": False}}
        return {".qwen/settings.json": json.dumps(settings | NO_REPORTING)}

    def variables(self, url):
        server = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "OPENAI_MODEL": MODEL}
        return server | {"QWEN_CODE_NO_RELAUNCH": "1"}

    def edit(self, path, old, new):
        return Call("edit", {"file_path": path, "old_string": old, "new_string": new})


AGENTS = {agent.program: agent for agent in (Codex(), OpenCode(), Pi(), GeminiCli(), QwenCode())}
