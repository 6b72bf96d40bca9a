"""Output to a terminal. Users' text is shown as text, never as markup or control codes."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer
from rich.console import Console
from rich.text import Text

from gramtorch.analysis.text import visible


def say(text: str) -> None:
    Console().print(Text(visible(text)), soft_wrap=True)


def complain(error: Exception) -> None:
    message = Text.assemble(("Error: ", "bold red"), visible(str(error)))
    Console(stderr=True).print(message, soft_wrap=True)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Report bad input in one message, with no traceback."""
    try:
        yield
    except (ValueError, OSError, MemoryError, ImportError) as error:
        complain(error)
        raise typer.Exit(1) from None


@contextmanager
def progress_bar(
    count: int, title: str = "Gradients", *, hidden: bool = False
) -> Iterator[Callable[[int], None]]:
    """Show a bar over `count` documents, which starts again if they need another pass.

    The library's log, which has the plan, is shown above it.
    """
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), disable=hidden) as bar, _logged():
        task, done = bar.add_task(title, total=count), 0

        def advance(documents: int) -> None:
            nonlocal done
            done += documents
            passes, rest = divmod(done - 1, count)
            name = f"{title}, pass {passes + 1}" if passes else title
            bar.update(task, completed=rest + 1, description=name)

        yield advance
        # A last pass may cover only some documents, as the rescoring of a shortlist does.
        bar.update(task, total=(last := (done - 1) % count + 1), completed=last)


@contextmanager
def _logged() -> Iterator[None]:
    logger, handler = logging.getLogger("gramtorch"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
