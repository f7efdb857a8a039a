"""What the requests of one middleware have in common."""

from guardmw import logs, metrics
from guardmw.asgi.ledger import Ledger
from guardmw.asgi.processes import Processes
from guardmw.asgi.workers import Workers
from guardmw.settings import Settings, SettingsError, variable

_ADVICE = {
    "request": "only gzip and deflate are read",
    "response": "add GuardMiddleware before any middleware that compresses, so that it runs inside",
}


class Shared:
    def __init__(self, settings: Settings) -> None:
        try:
            self.metrics = metrics.prometheus() if settings.metrics else metrics.Metrics()
        except ImportError as error:
            raise SettingsError(f"{variable('metrics')}: {error}") from None
        self.ledger = Ledger(settings.max_held_bytes, self.metrics)
        self.workers = Workers(settings.max_workers, self.metrics)
        self.processes = Processes(self.workers)
        self._warned_of: set[str] = set()

    def warn_of_encoding(self, side: str) -> None:
        if side not in self._warned_of:
            self._warned_of.add(side)
            logs.warning(
                f"guardmw.encoded_{side}", detail=f"A compressed {side} passed unguarded: {_ADVICE[side]}"
            )
