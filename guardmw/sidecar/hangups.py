"""Until there is a handler, SIGHUP would kill the process. So it is kept waiting, also in new workers."""

import signal
import sys


def hold() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def release() -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
