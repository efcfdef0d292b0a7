"""With this folder on PYTHONPATH, a whole taktd process gets the doubles."""

import atexit
import os
import sys
from types import SimpleNamespace

import doubles
from doubles.gpu import GPU

doubles.install(SimpleNamespace(setitem=dict.__setitem__, setattr=setattr))


@atexit.register
def _report():
    if problems := GPU.problems():
        print(f"GPU MISUSE: {problems}", file=sys.stderr, flush=True)
        os._exit(134)
