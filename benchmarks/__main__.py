"""python -m benchmarks speed, and python -m benchmarks gpu."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import speed, trial
from benchmarks.machine import describe_machine, prepare_environment
from benchmarks.processes import Failed
from benchmarks.results import Results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module, device in (("speed", speed, "auto"), ("gpu", trial, "cuda")):
        own = commands.add_parser(
            name,
            help=module.__doc__.splitlines()[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(own)
        own.add_argument("--device", choices=["auto", "cpu", "cuda"], default=device)
        own.add_argument("--out", type=Path, default=Path("runs", name), help="gets results.json and results.md")
        own.add_argument("--minutes", type=float, help="stop after so long; the same command then goes on")
        own.add_argument("--unsloth", metavar="PYTHON", help="of an environment that has it, if this one does not")
        own.set_defaults(module=module)
    options = parser.parse_args()
    results = Results(options.out, options.module.table, options.minutes)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="benchmarks-", ignore_cleanup_errors=True) as folder:
        try:
            prepare_environment(options.device, Path(folder))
            options.module.run(options, describe_machine(options.device, Path(folder)), results, Path(folder))
        except Failed as failure:
            sys.exit(str(failure))
        except KeyboardInterrupt:
            print("interrupted; the same command goes on from here", file=sys.stderr)
    if results.about:
        print(options.module.table(results))
    sys.exit(not results.succeeded)


if __name__ == "__main__":
    main()
