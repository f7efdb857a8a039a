"""What must be set around the import of vLLM and SGLang."""

import atexit
import gc
import logging
import os
import sys
from contextlib import contextmanager


@contextmanager
def importing_peers(make_target):
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    logging.disable()  # or a peer would pay for the tracebacks that it logs
    try:
        yield
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Run `make {make_target}`, which installs the peers.")
    gc.freeze()  # collecting between runs need not visit all of torch
    atexit.register(gc.unfreeze)  # or triton reports leaks
