"""`guardmw detect`, on small templates of our own and on servers with each habit."""

import json
import re
import subprocess
import sys

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from guardmw.cli import main
from guardmw.cli.detect import template as template_module
from guardmw.testing import Call, OutOfTokens, ScriptedModel
from tests.no_tools import knowing_no_tools
from tests.parsers.writing import render
from tests.servers import ROOT, free_port, serve
from tests.thinning import thinned

ENVELOPE = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
HERMES = f"<tool_call>{ENVELOPE}</tool_call>"
ASKED = ("log_tide", {"port": "Vik", "days": 2})


def tagged(newline, value="v if v is string else v | tojson"):
    return (
        "<tool_call><function={{ f.name }}>{% for k, v in f.arguments.items() %}"
        f"<parameter={{{{ k }}}}>{{{{ '{newline}' ~ ({value}) ~ '{newline}' }}}}</parameter>"
        "{% endfor %}</function></tool_call>"
    )


def template(call, *, opening="", thinking="", end="<|im_end|>"):
    return (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]"
        f"{{% if m.role == 'assistant' %}}{opening}{thinking}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}[assistant]{opening}{{% endif %}}"
    )


@pytest.fixture
def detect(capsys):
    def detect(*arguments):
        status = main(["detect", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert all(re.fullmatch(r"# .*|GUARDMW_[A-Z_]+=\S+", line) for line in out.splitlines())
        settings = dict(re.findall(r"^GUARDMW_(\w+)=(.*)", out, re.MULTILINE))
        return status, settings, out, err

    return detect


@pytest.fixture
def detect_in(detect, tmp_path, monkeypatch):
    def detect_in(source, name="chat.jinja"):
        (tmp_path / name).write_text(source)
        return detect(name)

    monkeypatch.chdir(tmp_path)
    return detect_in


@pytest.mark.parametrize(
    ("source", "format"),
    [
        (template(HERMES), "hermes"),
        (template(HERMES.replace("{{ f.arguments | tojson }}", "{{ '' + f.arguments }}")), "hermes"),
        (template(f"{{% generation %}}{HERMES}{{% endgeneration %}}"), "hermes"),
        (template(tagged("\\n")), "qwen3_coder"),
        (template(tagged("")), "mimo"),
        (template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", end="</s>"), "mistral"),
        (template(ENVELOPE, end="<|eot_id|>"), "llama3_json"),
        (
            template(HERMES, thinking="Here is my thought process:{{ m.reasoning }}Here is my response:"),
            "granite",
        ),
    ],
)
def test_a_template_gives_its_format(detect_in, source, format):
    status, settings, out, err = detect_in(source)
    assert (status, settings, err) == (0, {"FORMAT": format}, "") and "16 of the template's 16" in out


def test_the_models_name_settles_a_tie(detect_in):
    source = template(f"<tool_calls>[{ENVELOPE}]</tool_calls>", end="")
    assert "just as well: hunyuan_a13b" in detect_in(source)[2]
    assert detect_in(source, "Hunyuan-A13B.jinja")[1] == {"FORMAT": "hunyuan_a13b"}


def test_a_prompt_that_opens_the_think_block_is_noticed(detect_in):
    source = template(HERMES, opening="<think>", thinking="{{ m.reasoning_content }}</think>")
    assert detect_in(source)[1] == {"FORMAT": "hermes", "STARTS_IN_REASONING": "true"}


def test_the_output_is_an_env_file(detect_in, tmp_path, capsys, monkeypatch):
    (tmp_path / "guard.env").write_text(detect_in(template(HERMES))[2])
    monkeypatch.setattr("os.environ", {})
    assert main(["settings", "--json", "--env-file", "guard.env"]) == 0
    assert json.loads(capsys.readouterr().out)["GUARDMW_FORMAT"]["value"] == "hermes"


def test_a_misread_probe_is_named(detect_in):
    status, settings, out, err = detect_in(template(tagged("\\n", "v | trim if v is string else v | tojson")))
    assert (status, settings) == (0, {"FORMAT": "qwen3_coder"})
    assert all("misreads the probes with lines of code; outer whitespace" in text for text in (out, err))


def test_a_prompt_that_asks_for_another_format_is_a_warning(detect_in):
    assert "asks for phi4_mini_json's" in detect_in("Begin with functools." + template(ENVELOPE))[3]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (template(""), "offers tools but never writes a call"),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", "has no tools"),
        (template("RUN {{ f.name }} WITH {{ f.arguments }}\x1b"), "No format reads"),
    ],
)
def test_when_nothing_fits_the_server_is_suggested(detect_in, source, cause):
    status, _, out, err = detect_in(source)
    assert (status, out) == (1, "") and cause in err and "--upstream" in err and "\x1b" not in err


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% if %}", "on line 1"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% include 'chat.jinja' %}", "no loader"),
        ("{{ 'a' * 2_000_000 }}", "writes too much"),
        pytest.param(
            "{{ 'a' * 2_000_000_000 }}",
            "too much memory",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"),
        ),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "takes over 0.2 s",
        ),
    ],
)
def test_a_template_that_cannot_be_rendered_is_explained(detect_in, monkeypatch, source, cause):
    monkeypatch.setattr(template_module, "TIMEOUT", 0.2 if "takes" in cause else 30)
    status, _, out, err = detect_in(source)
    assert (status, out) == (2, "") and cause in err


@pytest.mark.parametrize("named", ["", "tokenizer_config.json"])
@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": template(HERMES)}},
        {
            "tokenizer_config.json": {
                "chat_template": [
                    {"name": "default", "template": "Hi"},
                    {"name": "tool_use", "template": template(HERMES)},
                ]
            }
        },
        {"tokenizer_config.json": {}, "chat_template.json": {"chat_template": template(HERMES)}},
        {"tokenizer_config.json": {"eos_token": {"content": "x"}}, "chat_template.jinja": template(HERMES)},
    ],
)
@thinned
def test_the_template_is_found_wherever_a_checkpoint_keeps_it(detect, tmp_path, files, named):
    for name, content in files.items():
        (tmp_path / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8-sig"
        )
    assert detect(tmp_path / named)[:2] == (0, {"FORMAT": "hermes"})


def test_a_checkpoints_own_response_template_is_tried_too(detect, tmp_path):
    own = {"fields": {"tool_calls": {"open": "<do>", "close": "</do>", "content": "json"}}}
    config = {"chat_template": template(f"<do>{ENVELOPE}</do>"), "response_template": own}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert detect(tmp_path)[:2] == (0, {"FORMAT": f"hf:{tmp_path}"})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no file"),
        (b"{}", "has no chat template"),
        (b"{", "not JSON"),
        (b"{\n\x80", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_source_is_explained(detect, tmp_path, content, cause):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    status, _, _, err = detect(tmp_path / "config.json")
    assert status == 2 and cause in err


def test_a_mirror_of_the_hub_whose_404s_are_bare(tmp_path):
    async def mirror(scope, receive, send):
        response = Response(status_code=404)
        if scope["path"].endswith("/main/chat_template.jinja"):
            response = Response(template(HERMES), headers={"etag": '"t"', "x-repo-commit": "1" * 40})
        await response(scope, receive, send)

    with serve(mirror, lifespan="off") as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        argv = [sys.executable, "-m", "guardmw.cli", "detect", "hf:harbour/pilot"]
        done = subprocess.run(argv, env=env, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert "GUARDMW_FORMAT=hermes" in done.stdout, done.stderr


def test_an_unreadable_source_is_named(detect, tmp_path):
    (tmp_path / "config.json").write_text('{"a": ' + "1" * 5000 + "}")
    for source in ("~nosuchuser/x", "x" * 300, tmp_path / "config.json"):
        status, _, _, err = detect(source)
        assert status == 2 and str(source) in err


# Servers

MISTRAL = render("mistral", [ASKED])
HERMES = render("hermes", [ASKED])
TRITON = "having tools in the request requires --tool-call-parser to be set"
UNMARKED = render("llama3_json", [ASKED])
K3 = "<|close|>response<|sep|>" + render("kimi_k3", [ASKED])


def unless_told(stripped, whole=MISTRAL):
    return lambda request: [whole if request.get("skip_special_tokens") is False else stripped]


def if_prompted(call):
    return lambda request: [
        call if '"name": "log_tide"' in request["messages"][0]["content"] else "Which tool?"
    ]


def refusing_auto(model):
    async def app(scope, receive, send):
        body = await Request(scope, receive).body()

        async def replay():
            return unread.pop() if unread else await receive()

        unread = [{"type": "http.request", "body": body}]
        refusal = JSONResponse({"error": {"message": "requires --enable-auto-tool-choice"}}, 400)
        await (model if b'"tool_choice"' in body else refusal)(scope, replay, send)

    return app


@pytest.mark.parametrize(
    ("app", "settings", "remark"),
    [
        (ScriptedModel(MISTRAL), {"FORMAT": "mistral"}, "leaves calls and markers"),
        (
            ScriptedModel("Hm.</think>" + render("glm47", [ASKED])),
            {"FORMAT": "glm45", "STARTS_IN_REASONING": "true"},
            "is off",
        ),
        (ScriptedModel(render("hermes", [("log_tide", {})])), {"FORMAT": "hermes"}, "not the call that"),
        (
            ScriptedModel(unless_told('log_tide{"days": 2}')),
            {"FORMAT": "mistral", "BACKEND": "vllm"},
            "strips markers",
        ),
        (ScriptedModel(unless_told("")), {"FORMAT": "mistral", "BACKEND": "vllm"}, "strips calls"),
        (ScriptedModel(unless_told("", HERMES)), {"FORMAT": "hermes"}, "send skip_special_tokens: false"),
        (ScriptedModel(lambda request: [MISTRAL * ("tool_choice" in request)]), {}, "seems to strip calls"),
        (refusing_auto(ScriptedModel(MISTRAL)), {"FORMAT": "mistral", "BACKEND": "vllm"}, "refuses tools"),
        (ScriptedModel(unless_told(Call(*ASKED))), {"FORMAT": "none"}, "The model writes mistral"),
        (
            ScriptedModel(lambda request: ["" if "tool_choice" in request else Call(*ASKED)]),
            {"FORMAT": "none"},
            "strips calls",
        ),
        (ScriptedModel(UNMARKED), {"FORMAT": "llama3_json"}, "has no marker"),
        (ScriptedModel('log_tide{"port":"Vik","days":2}'), {}, "may strip its markers"),
        (
            ScriptedModel(unless_told(UNMARKED + " " * 99)),
            {"FORMAT": "mistral", "BACKEND": "vllm"},
            "strips markers",
        ),
        (
            ScriptedModel(lambda request: ["Sure. " * ("tool_choice" in request) + MISTRAL]),
            {"FORMAT": "mistral"},
            "leaves calls and markers",
        ),
        (ScriptedModel(K3), {"FORMAT": "kimi_k3"}, "is off"),
        (
            ScriptedModel("Hm.<|close|>think<|sep|><|open|>response<|sep|>" + K3),
            {"FORMAT": "kimi_k3", "STARTS_IN_REASONING": "true"},
            "is off",
        ),
        (
            ScriptedModel("Hm.</ifm|think_fast>" + render("k2_horizon", [ASKED])),
            {"FORMAT": "k2_horizon", "STARTS_IN_REASONING": "true"},
            "is off",
        ),
        (knowing_no_tools(ScriptedModel(HERMES)), {"BACKEND": "prompt"}, "refuses tools"),
        (knowing_no_tools(ScriptedModel("Hi."), TRITON), {"BACKEND": "prompt"}, "Warning: No format reads"),
        (ScriptedModel(if_prompted(HERMES)), {"BACKEND": "prompt"}, "in its prompt"),
        (
            ScriptedModel(if_prompted(render("glm45", [ASKED]))),
            {"FORMAT": "glm47", "BACKEND": "prompt"},
            "in its prompt",
        ),
        (ScriptedModel("I cannot."), {}, "It may not call tools"),
        (ScriptedModel("Hm", OutOfTokens()), {}, "ran out of tokens"),
    ],
)
def test_a_server_gives_its_settings(detect, app, settings, remark):
    with serve(app, lifespan="off") as url:
        status, found, out, err = detect("--upstream", url + "/v1", "--model", "m")
    assert (status, found) == (0 if settings else 1, settings) and remark in out + err


def test_a_servers_only_model_is_asked_with_the_given_header(detect):
    model = ScriptedModel(MISTRAL)

    async def app(scope, *rest):
        await (JSONResponse({"data": [{"id": "only"}]}) if scope["method"] == "GET" else model)(scope, *rest)

    with serve(app, lifespan="off") as url:
        assert detect("--upstream", url, "--header", "Authorization: Bearer k")[0] == 0
    assert (model.replies[0].request["model"], model.replies[0].headers["authorization"]) == (
        "only",
        "Bearer k",
    )


def test_a_server_that_fails_is_explained(detect):
    with serve(JSONResponse({"error": {"message": "no such model"}}, 404), lifespan="off") as url:
        assert "404: no such model" in detect("--upstream", url, "--model", "m")[3]
        assert "--model" in detect("--upstream", url)[3]
    status, _, _, err = detect("--upstream", f"http://127.0.0.1:{free_port()}", "--model", "m")
    assert status == 2 and "cannot reach" in err
