"""A reply driven without the ASGI shell."""

import json

from guardmw.dialects import DIALECTS
from guardmw.dialects.body import Body
from guardmw.reply import StreamedReply, WholeReply


def new_reply(dialect, request, settings):
    dialect = DIALECTS[dialect]
    request = dialect.read_request(Body(json.dumps(request).encode(), dialect.members))
    if request.stream:
        return StreamedReply(settings, dialect.stream_codec(request), dialect.structured)
    return WholeReply(settings, dialect.document_codec(request), dialect.structured)


def drive(reply, steps):
    """Take the steps, unless the reply is over, and give its output."""
    if not reply.ended:
        try:
            for job in filter(None, steps):
                job.run()
        except Exception as error:
            reply.end(error)
    return reply.take()
