"""Parsers that users bring: in threads and in processes, on asyncio and trio."""

import os

import anyio
import pytest

from guardmw import GuardMiddleware
from guardmw.testing import OutOfTokens, RunAway, ScriptedModel, Sleep
from tests.asgi import custom_parsers
from tests.harness import Exchange, chat_request, guarded, hermes
from tests.reliability.clock import virtual_time
from tests.thinning import thinned

pytestmark = [pytest.mark.anyio, thinned]

COMMANDS = "tests.asgi.custom_parsers:Commands"
everywhere = pytest.mark.parametrize("offload", ["auto", "process"])


def saying(*steps):
    return ScriptedModel(*steps, token_size=999)


def obeying(**settings):
    """A guarded model that follows the script in each request."""
    model = saying(lambda request: [Sleep(s) if isinstance(s, float) else s for s in request["script"]])
    return GuardMiddleware(model, **{"format": COMMANDS, **settings})


async def together(app, *scripts, model="m"):
    exchanges = [Exchange(chat_request(script=script, model=model)) for script in scripts]
    async with anyio.create_task_group() as tasks:
        for exchange in exchanges:
            tasks.start_soon(exchange.run, app)
    return [exchange.chat for exchange in exchanges]


@everywhere
@pytest.mark.parametrize("stream", [True, False])
async def test_it_runs_off_the_loop(offload, stream):
    chat = (
        await guarded(saying("where"), chat_request(stream=stream), format=COMMANDS, offload=offload)
    ).chat
    pid, on_main_thread = chat.content.split()
    assert int(pid) != os.getpid() if offload == "process" else on_main_thread == "False"


@everywhere
async def test_what_it_returns_is_checked(offload, caplog):
    faults = {
        "call [1]": "invalid_arguments",
        'call {"a": ': "invalid_arguments",
        'call {"a": [[[]]]}': "depth",
        'call {"a": "' + "x" * 200 + '"}': "tool_call_bytes",
        **dict.fromkeys(["raise", "exit", "junk", "number", "stray"], "parser_error"),
    }
    app = obeying(offload=offload, max_depth=3, max_tool_call_bytes=100, max_workers=2, ending="finish")
    healthy, *faulty = await together(
        app, ["Hi ", 0.05, 'call {"a": "\n"}', "call"], *([fault] for fault in faults)
    )
    assert (healthy.content, healthy.calls) == ("Hi ", [("rm", {"a": "\n"}), ("rm", {})])
    assert [(chat.note["reason"], chat.calls) for chat in faulty] == [
        (reason, []) for reason in faults.values()
    ]
    assert "KeyError" in caplog.text and "RAISE" not in caplog.text


async def test_a_parser_that_only_buffers_is_bounded():
    assert (await guarded(saying(RunAway("buffer")), format=COMMANDS, max_tool_call_bytes=99)).reasons == [
        "tool_call_bytes"
    ]
    assert (
        await guarded(saying(*["buffer", "prose"] * 50), format=COMMANDS, max_tool_call_bytes=99)
    ).trips == []


async def test_a_call_made_up_after_a_cut_is_withheld():
    parser = custom_parsers.Repairing
    assert (await guarded(saying("/srv/app"), format=parser)).chat.calls == [("rm", {"path": "/srv/app"})]
    result = await guarded(saying("/srv/app", OutOfTokens()), format=parser, ending="finish")
    assert (result.chat.calls, result.reasons) == ([], ["incomplete_call"])
    result = await guarded(saying("/srv/app", OutOfTokens()), format=parser)
    assert [name for name, _ in result.chat.calls] == ["guardmw_error_call_was_cut_write_less"]


@everywhere
async def test_the_budget_covers_all_feeds(offload):
    model = saying(RunAway("sleep 0.02"))
    result = await guarded(model, format=COMMANDS, offload=offload, parse_budget=0.1, ending="finish")
    assert (result.reasons, result.chat.finish) == (["parse_budget"], "length")


@everywhere
async def test_waiting_for_a_worker_is_not_parse_time(offload):
    chats = await together(obeying(offload=offload, max_workers=1, parse_timeout=0.25), *[["sleep 0.05"]] * 8)
    assert [chat.finish for chat in chats] == ["stop"] * 8


@virtual_time
async def test_a_stuck_process_is_killed_and_harms_no_other_stream():
    app = obeying(offload="process", parse_timeout=0.3, max_workers=2, ending="finish")
    stuck, flowing = await together(app, ["where", "backtrack"], ["where", *[0.03, "."] * 30, "where"])
    assert (stuck.note["reason"], stuck.finish, flowing.finish) == ("parse_timeout", "length", "stop")
    with pytest.raises(ProcessLookupError):
        os.kill(int(stuck.content.split()[0]), 0)
    pid = flowing.content.split()[0]
    assert flowing.content == f"{pid} True {'.' * 30}{pid} True "
    later = await together(app, ["where", 0.1], ["where", 0.1], ["where"])
    pids = {chat.content.split()[0] for chat in later}
    assert pid in pids and len(pids) <= 2


async def test_a_trip_does_not_wait_for_a_stuck_parser():
    (chat,) = await together(obeying(offload="process", parse_timeout=None, total_timeout=1.5), ["backtrack"])
    assert chat.note["reason"] == "total_timeout"


async def test_a_request_that_waits_for_its_parser_can_be_cancelled():
    custom_parsers.let_go.clear()
    with anyio.move_on_after(0.2) as scope:
        await together(obeying(parse_timeout=None), ["hang"])
    began = scope.deadline
    custom_parsers.let_go.set()
    assert scope.cancelled_caught and anyio.current_time() - began < 15  # the parser would wait for 30 s


async def test_hung_threads_starve_nobody_and_do_not_pile_up():
    app = obeying(format=f"m={COMMANDS},hermes", max_workers=1, parse_timeout=0.05, offload="thread")
    custom_parsers.let_go.clear()
    try:
        assert [chat.note["reason"] for chat in await together(app, *[["hang"]] * 3)] == ["parse_timeout"] * 3
        assert (await together(app, ["Hi"]))[0].finish == "stop"
        reasons = [chat.note["reason"] for chat in await together(app, *[["hang"]] * 3)]
        assert sorted(reasons) == ["parse_timeout", "parser_error", "parser_error"]
        assert (await together(app, [hermes("ls", {})], model="qwen"))[0].calls == [("ls", {})]
    finally:
        custom_parsers.let_go.set()
    with anyio.fail_after(10):
        while (await together(app, ["Hi"]))[0].finish != "stop":
            await anyio.sleep(0.01)


async def test_the_hosts_thread_pool_is_not_drawn_on():
    limiter = anyio.to_thread.current_default_thread_limiter()
    total, limiter.total_tokens = limiter.total_tokens, 1
    try:
        async with limiter:
            result = await guarded(saying("call {}", "raise"), format=COMMANDS, offload="thread")
    finally:
        limiter.total_tokens = total
    assert (result.chat.calls, result.reasons) == ([("rm", {})], ["parser_error"])
