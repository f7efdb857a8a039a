"""The sidecar's CPU beside that of nginx as a plain proxy, before the same server. Linux only."""

import asyncio
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.load import BODY, STREAMS, post
from benchmarks.server import CHAT, PACE, SHORT, recordings
from benchmarks.streams import require, verdict
from tests.servers import free_port, serve_command

REQUESTS, AT_ONCE, ROUNDS = 2000, 8, 3
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events { worker_connections 2048; }
http {
    access_log off; client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    upstream model { server %s; keepalive 64; }
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass http://model; proxy_http_version 1.1;
            proxy_set_header Connection ""; proxy_buffering off;
        }
    }
}
"""


@contextmanager
def nginx_before(upstream):
    with tempfile.TemporaryDirectory() as folder:
        port, config = free_port(), Path(folder, "nginx.conf")
        config.write_text(NGINX % (upstream.removeprefix("http://"), port))
        with serve_command("nginx", "-p", folder, "-c", config, port=port) as server:
            yield server


def cpu_seconds(server):
    threads = Path(f"/proc/{server.process.pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


async def paced_events(session, prose):
    async def read(number):
        async with post(session, "bare", "prose", number / STREAMS) as response:
            require(await response.read() == b"".join(prose.events), "a stream was changed")

    await asyncio.gather(*map(read, range(STREAMS)))
    return STREAMS * len(prose.events)


async def short_requests(session, prose):
    async def ask():
        for _ in range(REQUESTS // AT_ONCE):
            async with session.post(f"/bare{CHAT}?kind=short", data=BODY) as response:
                require(await response.read() == b"".join(SHORT), "a reply was changed")

    await asyncio.gather(*(ask() for _ in range(AT_ONCE)))
    return REQUESTS


async def microseconds_each(server, load, prose):
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        before = cpu_seconds(server)
        count = await load(session, prose)
        return (cpu_seconds(server) - before) / count * 1e6


def compare(title, load, target, servers):
    prose = recordings()["prose"]
    rounds = [[asyncio.run(microseconds_each(one, load, prose)) for one in servers] for _ in range(ROUNDS)]
    costs = "".join(f"{median(column):10.0f}" for column in zip(*rounds, strict=True))
    ratio = median(guarded / nginx for nginx, _, guarded in rounds)
    print(f"{title:16}{costs}{ratio:8.1f}", verdict(ratio, target), flush=True)
    return ratio <= target


def main():
    if not shutil.which("nginx"):
        sys.exit("This benchmark needs nginx on the PATH.")
    with ExitStack() as stack:
        upstream = stack.enter_context(serve_command(sys.executable, "-m", "benchmarks.server", "{port}")).url
        sidecar = [sys.executable, "-m", "guardmw.cli", "serve", "--upstream", upstream, "--port", "{port}"]
        servers = [
            stack.enter_context(nginx_before(upstream)),
            stack.enter_context(serve_command(*sidecar, env={"GUARDMW_ENABLED": "false"})),
            stack.enter_context(serve_command(*sidecar, env={"GUARDMW_FORMAT": "hermes"})),
        ]
        print(
            f"µs of CPU. {STREAMS} streams with a token every {PACE * 1000:g} ms; {AT_ONCE} requests at once."
        )
        print(f"{'':16}{'nginx':>10}{'guard off':>10}{'sidecar':>10}{'ratio':>8}")
        met = [
            compare("A paced event", paced_events, 2, servers),
            compare("A short request", short_requests, 6, servers),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
