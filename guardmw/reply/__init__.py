"""One reply, from the app's bytes to the client's. Nothing here waits or does I/O.

    app bytes -> sse -> codec.read -> guard -> codec.write -> client bytes

`feed`, `settle` and `close` return steps to drive (see guard/jobs.py), and `take` gives the output so far.
Any exception from them, or from driving a job, goes to `end`.
"""

from guardmw.reply.base import Reply
from guardmw.reply.streamed import StreamedReply
from guardmw.reply.whole import WholeReply

__all__ = ["Reply", "StreamedReply", "WholeReply"]
