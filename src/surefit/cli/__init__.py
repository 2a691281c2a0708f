"""The command line. This module imports next to nothing, so that Ctrl-C is handled from the start."""

import signal
import sys
from types import FrameType


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        if sys.stderr:
            print("interrupted", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    finally:
        if callable(signal.getsignal(signal.SIGINT)):
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # the libraries' exit handlers would each print a traceback


def _run() -> None:
    from surefit.core.import_shield import ImportShield
    from surefit.core.std_streams import guard_streams

    guard_streams()
    shield = ImportShield()

    def interrupt(number: int, frame: FrameType | None) -> None:
        if not shield.postpones(number, frame):
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)

    from surefit.cli.commands import app

    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith(("--local_rank=", "--local-rank=")):
        del arguments[0]  # the deepspeed launcher adds it, and sets LOCAL_RANK too
    app(arguments, prog_name="surefit")
