"""A progress bar on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def counting(what: str, total: int, *, stays: bool = False) -> Iterator[Callable[[], None]]:
    """Gives the function that counts one more. Unless it `stays`, the bar shows only on a terminal."""
    console = Console(stderr=True)
    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=not stays,
        disable=not (stays or console.is_terminal),
        refresh_per_second=2,
        # Several threads of a caller's program may each have a bar, and its own output is not ours.
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task(what, total=total)
        yield lambda: progress.advance(task)
