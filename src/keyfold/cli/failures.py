"""Ends a command that has failed with one line that names the cause, and a fitting exit status."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from keyfold.support.errors import KeyfoldError

# A shell reports 128 plus the number of the signal: SIGINT and SIGPIPE.
_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141

# When PyTorch on the CPU, cuDNN, cuBLAS or onnxruntime runs out of memory, only the message says so.
_FAILED_ALLOCATION = re.compile(
    "out of memory|(can't|cannot|failed to) allocate memory|not enough memory:|bad_alloc|alloc_failed", re.IGNORECASE
)


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Exit with a message if the user or the machine makes the block fail. A bug keeps its traceback."""
    try:
        yield
        if sys.stdout:
            sys.stdout.flush()
    except (Exception, KeyboardInterrupt) as error:
        failure = _explain(error)
        if failure is None:
            raise
        _flush_or_drop_stdout()
        with suppress(OSError):
            print(f"keyfold: {failure[0]}", file=sys.stderr)
        sys.exit(failure[1])


def _explain(error: BaseException) -> tuple[str, int] | None:
    """Return the message and the status. Libraries wrap Ctrl-C and a lack of memory in errors of their own."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if any(isinstance(cause, KeyboardInterrupt) for cause in causes):
        return "interrupted", _INTERRUPTED
    if isinstance(error, BrokenPipeError):
        return "cannot write the output: the pipe was closed", _PIPE_CLOSED
    for cause in causes:
        if isinstance(cause, MemoryError) or _FAILED_ALLOCATION.search(str(cause)):
            where = " on the GPU" if re.search("CUDA|CUDNN|CUBLAS|MPS|XPU", str(cause)) else ""
            return f"out of memory{where}: use a smaller --size, network or batch size, or fewer images", _FAILED
    if isinstance(error, KeyfoldError):
        return str(error), _FAILED
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write {error.filename or 'the output'}: {error.strerror}", _FAILED
    return None


def _flush_or_drop_stdout() -> None:
    """Python would otherwise try the failed write again as it exits, and print a second error."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
