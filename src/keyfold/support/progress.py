"""Progress bars and notes, on stderr. The command turns them on; the library is silent by default."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar

from rich.console import Console
from rich.progress import Progress

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress bars and notes on stderr for the keyfold calls made inside the block."""
    console = Console(stderr=True, markup=False, highlight=False)
    display = Progress(console=console, transient=True, redirect_stdout=False)
    with display if console.is_terminal else nullcontext():
        token = _display.set(display)
        try:
            yield
        finally:
            _display.reset(token)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Open a bar of `total` units and yield the function that advances it."""
    display = _display.get()
    if display is None:
        yield lambda _: None
        return
    task = display.add_task(description.replace("[", r"\["), total=total)
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)


def note(message: str) -> None:
    """Tell the user something that is not a result."""
    if display := _display.get():
        display.console.print(message, soft_wrap=True)


def duration_text(seconds: float) -> str:
    """Write a rough duration, such as `40 s`, `12 min` or `3.5 h`."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def notes_are_shown() -> bool:
    """Tell whether `note` reaches the user, so that work which only feeds a note can be skipped."""
    return _display.get() is not None
