"""The caller's own listeners."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from surefit.core.events import Emit, Evaluated, Event, Note, Saved, Started, Stepped

Public = Note | Started | Stepped | Evaluated | Saved
Callback = Callable[[Public], object]


@contextmanager
def called_back(callbacks: Sequence[Callback], stop: Callable[[], None]) -> Iterator[Emit]:
    """The first exception asks the run to save and stop, and is raised once it has."""
    raised: list[Exception] = []

    def listen(event: Event) -> None:
        try:
            for callback in callbacks:
                if isinstance(event, Public) and not raised:
                    callback(event)
        except Exception as error:  # noqa: BLE001 - raised below
            raised.append(error)
            stop()

    try:
        yield listen
    except KeyboardInterrupt:
        if not raised:
            raise
    if raised:
        raise raised[0]
