"""Each step of docs/deploying.md, on vLLM's real API server. Only `make test-vllm` runs this.

vLLM is slow to start, so a class shares one server. `hermes` is an ordinary parser of vLLM's, and
`qwen3_coder` an engine-based one, which removes calls from the text even under `tool_choice: "none"`.
"""

import re

import anthropic
import openai
import pytest

from tests.servers import wait_until
from tests.vllm.clients import chat, messages, openai_client, responses
from tests.vllm.launch import MIDDLEWARE, parser, sidecar, vllm
from tests.vllm.script import CALLS, Script

CAP = {"max_tool_call_bytes": "256"}
PAST_THE_CAP = "x" * 400
THOUGHT = "<think>Which port?</think>"
EXCLUDE_TOOLS = "--exclude-tools-when-tool-choice-none"
HISTORY = [{"role": "assistant", "content": "Which harbour?"}]  # the template wants the user to begin
CALLED = {chat: "tool_calls", responses: "completed", messages: "tool_use"}
CUT = {chat: "length", responses: "incomplete", messages: "max_tokens"}

every_route = pytest.mark.parametrize("ask", [chat, responses, messages])
streamed_and_whole = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


def calling(model, before="", port="Brest"):
    return Script(model, before + CALLS[model].replace("PORT", port))


def assert_called(ask, reply, port="Brest"):
    assert (reply.calls, reply.ending) == ([("tides", {"days": 2, "port": port})], CALLED[ask])


def assert_gets_the_call(site, model, ask, stream, thought=""):
    script = calling(model, f"{thought}Looking.")
    reply = ask(site, script, stream)
    assert_called(ask, reply)
    assert reply.text.strip() == "Looking."
    assert '"tides"' in site.engine_saw(script, "start")["prompt"]


def trips(site):
    return site.log_lines("guardmw.trip", "tool_call_bytes")


def the_trip_after(earlier, site):
    [line] = wait_until(lambda: trips(site)[len(earlier) :])
    return line


def stop_a_runaway(site, model, ask, thought=""):
    """Check the ending and the engine's abort, and return the trip's line in the log."""
    earlier = trips(site)
    script = Script(model, thought + CALLS[model].partition("PORT")[0] + PAST_THE_CAP, hangs=True)
    reply = ask(site, script, stream=True)
    assert (reply.calls, reply.ending) == ([], CUT[ask])
    wait_until(lambda: site.engine_saw(script, "abort"))
    return the_trip_after(earlier, site)


def assert_has_time_and_level(line, enforced):
    assert re.search(rf"\d\d:\d\d:\d\d\S* WARNING guardmw\.trip .* enforced={enforced} ", line)


def parsed_by_the_guard(reply):
    """vLLM gives a Chat call an id of this form, and the guard does not."""
    return not reply.raw.choices[0].message.tool_calls[0].id.startswith("chatcmpl-tool-")


class Serving:
    """What holds at every step. A subclass names its `model`, and has the fixture `site`."""

    thought = ""

    @every_route
    @streamed_and_whole
    def test_the_sdk_gets_its_call(self, site, ask, stream):
        assert_gets_the_call(site, self.model, ask, stream, self.thought)


class Enforcing(Serving):
    """What holds from step 3 on."""

    @every_route
    def test_a_trip_is_logged_and_aborts_the_engine(self, site, ask):
        assert_has_time_and_level(stop_a_runaway(site, self.model, ask, self.thought), enforced="true")


class WithParser:
    """What holds while vLLM has a tool parser."""

    @every_route
    def test_a_strict_tool_keeps_its_grammar(self, site, ask):
        script = calling(self.model)
        assert_called(ask, ask(site, script, stream=True, strict=True))
        assert site.engine_saw(script, "start")["grammar"]

    @every_route
    def test_a_call_can_be_required(self, site, ask):
        script = calling(self.model)
        assert_called(ask, ask(site, script, stream=True, required=True))
        assert site.engine_saw(script, "start")["grammar"]


class TestWatching(Serving):
    """Steps 1 and 2."""

    model = "hermes"

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        with vllm(*MIDDLEWARE, *parser("hermes"), shadow="all", **CAP) as site:
            yield site

    @every_route
    @streamed_and_whole
    def test_a_trip_is_logged_and_the_call_goes_through(self, site, ask, stream):
        earlier = trips(site)
        assert_called(ask, ask(site, calling("hermes", port=PAST_THE_CAP), stream), port=PAST_THE_CAP)
        assert_has_time_and_level(the_trip_after(earlier, site), enforced="false")

    def test_the_sidecar_at_step_1(self, site):
        """The guard inside changes nothing, so to the sidecar this is plain vLLM."""
        with sidecar(site, shadow="all", **CAP) as front:
            for ask in CALLED:
                earlier = trips(front)
                reply = ask(front, calling("hermes", port=PAST_THE_CAP), stream=True)
                assert_called(ask, reply, port=PAST_THE_CAP)
                assert '"enforced": false' in the_trip_after(earlier, front)

    def test_the_sidecar_at_step_3(self, site):
        with sidecar(site, **CAP) as front:
            for ask in CALLED:
                assert_gets_the_call(front, "hermes", ask, stream=True)
                assert '"enforced": true' in stop_a_runaway(front, "hermes", ask)


class TestEnforcing(Enforcing, WithParser):
    """Step 3."""

    model = "qwen3_coder"

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        with vllm(*MIDDLEWARE, *parser("qwen3_coder"), **CAP) as site:
            yield site


class TestParsing(Enforcing):
    """Step 4. The reasoning parser stays, and is engine-based too."""

    model = "qwen3_coder"
    thought = THOUGHT

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        formats = "qwen3_coder=qwen3_coder,mistral=mistral"
        with vllm(*MIDDLEWARE, "--reasoning-parser", "qwen3", format=formats, backend="vllm", **CAP) as site:
            yield site

    def test_the_sidecar_at_step_4(self, site):
        """The guard inside has no format for this model, and leaves its requests and its text alone."""
        with pytest.raises(openai.BadRequestError, match="--tool-call-parser"):
            chat(site, calling("hermes", THOUGHT), stream=True)
        with sidecar(site, format="hermes", backend="vllm", **CAP) as front:
            for ask in CALLED:
                assert_gets_the_call(front, "hermes", ask, True, THOUGHT)
                assert_gets_the_call(front, "hermes", ask, False, THOUGHT)
                assert '"enforced": true' in stop_a_runaway(front, "hermes", ask, THOUGHT)

    @every_route
    @streamed_and_whole
    def test_a_call_may_end_the_reasoning(self, site, ask, stream):
        assert_called(ask, ask(site, calling(self.model, "<think>Which port?"), stream))

    @pytest.mark.parametrize("ask", [chat, responses])
    def test_special_markers_are_kept(self, site, ask):
        assert_gets_the_call(site, "mistral", ask, True, THOUGHT)

    @streamed_and_whole
    def test_responses_echoes_the_clients_tool_choice(self, site, stream):
        assert responses(site, calling(self.model, THOUGHT), stream).raw.tool_choice == "auto"

    @every_route
    def test_it_gives_up_the_grammar_of_a_strict_tool(self, site, ask):
        script = calling(self.model, THOUGHT)
        assert_called(ask, ask(site, script, stream=True, strict=True))
        assert not site.engine_saw(script, "start")["grammar"]

    @pytest.mark.parametrize("ask", [chat, messages])
    def test_it_gives_up_required_calls(self, site, ask):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="--tool-call-parser"):
            ask(site, calling(self.model, THOUGHT), stream=True, required=True)

    def test_responses_takes_required_and_does_not_enforce_it(self, site):
        script = calling(self.model, THOUGHT)
        assert_called(responses, responses(site, script, stream=True, required=True))
        assert not site.engine_saw(script, "start")["grammar"]

    def test_it_gives_up_the_calls_of_a_stored_response(self, site):
        reply = responses(site, calling(self.model, THOUGHT), stream=False)
        with openai_client(site) as client:
            assert "<function=tides>" in client.responses.retrieve(reply.raw.id).output_text


class TestAnOrdinaryParserKept(Enforcing, WithParser):
    """Step 4, with the parser kept for the requests that need it."""

    model = "hermes"

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        formats = "hermes=hermes,mistral=mistral"
        with vllm(*MIDDLEWARE, *parser("hermes"), format=formats, backend="vllm", **CAP) as site:
            yield site

    def test_the_guard_parses_all_but_strict_tools(self, site):
        assert parsed_by_the_guard(chat(site, calling(self.model), stream=False))
        assert not parsed_by_the_guard(chat(site, calling(self.model), stream=False, strict=True))
        assert not site.log_lines("guardmw.backend_ignored")

    def test_messages_gives_up_special_markers(self, site):
        reply = messages(site, calling("mistral"), stream=False)
        assert (reply.calls, reply.text) == ([], 'tides{"days": 2, "port": "Brest"}')


class TestAnEngineBasedParserKept(Enforcing, WithParser):
    """Step 4's variables with step 3's flags."""

    model = "qwen3_coder"

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        with vllm(*MIDDLEWARE, *parser("qwen3_coder"), format="qwen3_coder", backend="vllm", **CAP) as site:
            yield site

    def test_vllm_goes_on_parsing_and_the_log_says_so(self, site):
        assert not parsed_by_the_guard(chat(site, calling(self.model), stream=False))
        [line] = site.log_lines("guardmw.backend_ignored")
        assert "--tool-call-parser qwen3_coder" in line


class BehindTheSidecar(Serving):
    """`BACKEND=vllm` in the sidecar, which cannot see vLLM's `flags`."""

    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        formats = ",".join(f"{model}={model}" for model in CALLS)
        with (
            vllm(*cls.flags) as server,
            sidecar(server, format=formats, backend="vllm", retries="1", **CAP) as site,
        ):
            yield site

    @every_route
    def test_a_trip_is_logged_and_aborts_the_engine(self, site, ask):
        assert '"enforced": true' in stop_a_runaway(site, self.model, ask, self.thought)

    @every_route
    def test_a_refused_history_is_mended(self, site, ask):
        earlier, script = site.log_lines("guardmw.repaired"), calling(self.model, self.thought)
        assert_called(ask, ask(site, script, stream=True, history=HISTORY))
        assert all(message["content"] in site.engine_saw(script, "start")["prompt"] for message in HISTORY)
        assert '"role_order"' in site.log_lines("guardmw.repaired")[len(earlier)]


class TestTheSidecarAndAnOrdinaryParser(BehindTheSidecar, WithParser):
    model, flags = "hermes", (*parser("hermes"), EXCLUDE_TOOLS)


class TestTheSidecarAndAnEngineBasedParser(BehindTheSidecar, WithParser):
    model, flags = "qwen3_coder", parser("qwen3_coder")


class TestTheSidecarAndNoParser(BehindTheSidecar):
    model, flags, thought = "qwen3_coder", ("--reasoning-parser", "qwen3", EXCLUDE_TOOLS), THOUGHT

    @pytest.mark.parametrize("ask", [chat, responses])
    def test_special_markers_are_kept(self, site, ask):
        assert_gets_the_call(site, "mistral", ask, True, THOUGHT)


def test_vllm_does_not_start_if_the_model_would_see_no_tools():
    flag = EXCLUDE_TOOLS
    with (
        pytest.raises(
            RuntimeError, match=rf"(?s)exited with [1-9].*{flag} hides the tools.*Remove that flag"
        ),
        vllm(*MIDDLEWARE, flag, format="hermes", backend="vllm"),
    ):
        pass
