"""An R process that stays open, so that starting it is not timed."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

SERVER = """
suppressMessages({{library(tclust); library(robustbase)}}); set.seed(1)
x <- array(readBin("{data}", "double", {size}), c({shape}))
input <- file("stdin", "r")
while (length(readLines(input, 1))) {{
  sink("/dev/null"); result <- suppressWarnings({expression}); sink()
  cat(sprintf("%.17g", result), "\\n"); flush(stdout())
}}
"""


@contextmanager
def in_r(expression, x):
    """Yield a function that evaluates an expression in the array `x`, and returns its numbers."""
    with tempfile.TemporaryDirectory() as folder:
        data, script = Path(folder, "x"), Path(folder, "server.R")
        x.T.tofile(data)
        shape = ", ".join(map(str, x.shape))
        script.write_text(SERVER.format(data=data, size=x.size, shape=shape, expression=expression))
        with subprocess.Popen(["Rscript", script], stdin=-1, stdout=-1, text=True) as server:

            def evaluate():
                print(file=server.stdin, flush=True)
                return np.array(server.stdout.readline().split(), float)

            yield evaluate
