"""What the requests of one middleware have in common."""

from guardmw import logs, metrics
from guardmw.asgi.ledger import Ledger
from guardmw.asgi.processes import Processes
from guardmw.asgi.workers import Workers
from guardmw.settings import Settings, SettingsError, variable


class Shared:
    def __init__(self, settings: Settings) -> None:
        try:
            self.metrics = metrics.prometheus() if settings.metrics else metrics.Metrics()
        except ImportError as error:
            raise SettingsError(f"{variable('metrics')}: {error}") from None
        self.ledger = Ledger(settings.max_held_bytes, self.metrics)
        self.workers = Workers(settings.max_workers, self.metrics)
        self.processes = Processes(self.workers)
        self._warned_of_encoding = False

    def warn_of_encoding(self) -> None:
        if not self._warned_of_encoding:
            self._warned_of_encoding = True
            advice = "add GuardMiddleware before any middleware that compresses, so that it runs inside"
            logs.warning("guardmw.encoded_response", detail=f"A response went out unguarded: {advice}")
