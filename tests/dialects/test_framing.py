import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from guardmw.wire.framing import EventStream, encode_event
from tests.harness import Exchange, guard, sending, sse_events


def frame(chunks):
    framer = EventStream()
    return [frame for chunk in chunks for frame in framer.feed(chunk)], framer.take_pending()


def bytewise(data):
    return [data[at : at + 1] for at in range(len(data))]


@pytest.mark.parametrize("split", [lambda data: [data], bytewise])
@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        (b"data: a\n\ndata: b\n\n", [b"a", b"b"]),
        (b"data: a\r\n\r\ndata: b\r\n\r\n", [b"a", b"b"]),
        (b"data: a\r\rdata: b\r\r", [b"a", b"b"]),
        (b"data: a\r\n\ndata: b\n\r\n", [b"a", b"b"]),
        (b"\xef\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n", [b"a"]),
        (b": ping\n: ping\n\ndata:a\n: inside\ndata:  b\ndata\n\n", [b"a\n b\n"]),
        ("data: 潮\u2028\x85🚢\n\n".encode(), ["潮\u2028\x85🚢".encode()]),
        (b"retry: 5\n\nid: 1\nunknown\ndata: a\n\ndata: cut", [b"a"]),
    ],
)
def test_events(stream, expected, split):
    frames, tail = frame(split(stream))
    assert [frame.data for frame in frames if frame.data is not None] == expected
    assert b"".join(frame.raw for frame in frames) + tail == stream


@given(
    st.lists(
        st.sampled_from([b"\n", b"\r", b"\r\n", b"data:", b"data: x", b":", b"event: e", b" "]), max_size=30
    )
)
def test_any_chunking_agrees_with_a_plain_reader(pieces):
    stream = b"".join(pieces) + b": end\n"
    for chunks in ([stream], pieces + [b": end\n"], bytewise(stream)):  # noqa: RUF005
        frames, tail = frame(chunks)
        assert [f.data.decode() for f in frames if f.data is not None] == [d for _, d in sse_events(stream)]
        assert b"".join(f.raw for f in frames) + tail == stream


@given(
    st.lists(st.sampled_from([b"\n", b"\r", b"\r\n", b"data:", b"x", b"event:", b"id:", b" "]), max_size=9)
)
@example([b"event: e\r\n", b"data: x\r\n"])
def test_a_chunk_that_may_be_one_event_reads_as_it_does_in_pieces(pieces):
    for ending in (b"\n", b"\r\n", b"data: y\n\n", b"data:y\r\n\r\n"):
        stream = b"".join(pieces) + ending
        whole, in_pieces = (
            [(f.data, f.name, f.other_lines) for f in frame(chunks)[0] if f.data is not None]
            for chunks in ([stream], bytewise(stream))
        )
        assert whole == in_pieces


@given(st.lists(st.sampled_from([b"\n", b"\r", b"\n\n", b"data: ", b"x", b"event: e\n", b" "]), max_size=5))
def test_a_chunk_that_opens_like_the_last_reads_as_it_does_in_pieces(pieces):
    for opening in (b"data: ", b"data:", b"event: e\ndata: "):
        chunks = [opening + b"a\n\n", opening + b"".join(pieces) + b"\n\n", opening + b"b\n\n"]
        whole, in_pieces = (
            [(f.data, f.name) for f in frame(split)[0] if f.data is not None]
            for split in (chunks, bytewise(b"".join(chunks)))
        )
        assert whole == in_pieces


def test_a_comment_does_not_wait_for_a_blank_line():
    assert frame([b": ping\n"])[1] == b""


def test_a_split_crlf_stays_with_its_event():
    frames, _ = frame([b"data: a\r\n\r", b"\n"])
    assert [frame.raw for frame in frames] == [b"data: a\r\n\r\n"]


@pytest.mark.parametrize("split", [lambda data: [data], bytewise])
def test_the_limit_is_on_one_event(split):
    def guarded(stream):
        return guard(sending(*split(stream)), Exchange(path="/t"), routes="/t=text", max_event_bytes=20)

    exact = b"data: " + b"x" * 12 + b"\n\n"
    assert guarded(exact * 5).body == exact * 5
    for stream in (exact.replace(b":", b":x"), b"data: " + b"x" * 15, b":" + b"x" * 20):
        assert guarded(stream).reasons == ["event_bytes"]


def test_encoding_keeps_every_line():
    assert sse_events(encode_event(b"a\n b\n", b"note")) == [("note", "a\n b\n")]
