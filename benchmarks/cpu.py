"""The CPU time of a server in another process. Linux only."""

import ctypes
import time


def cpu_seconds(server):
    """Of all its threads, also those that have ended."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)):
        raise RuntimeError(f"the server has exited:\n{server.output()}")
    return time.clock_gettime(clock.value)
