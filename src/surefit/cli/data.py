import json
import sys
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile, Overrides, StageType
from surefit.core.diagnoses import Diagnosis
from surefit.core.events import Note

EXAMPLES_SHOWN = 3


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print input_ids and labels, one example a line.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="How many to show. Default: 3, or all with --json.")] = None,
    held_out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the held-out rows, with all their columns, to a new file."),
    ] = None,
    stage: StageType = None,
) -> None:
    """Show the training examples as the model sees them."""
    from rich.console import Console

    from surefit.commands.load_config import read_config
    from surefit.core.std_streams import is_discarded
    from surefit.core.terminal import coloured

    with exit_on_error() as terminal:
        if held_out and (as_json or limit):
            raise Diagnosis("bad-config", "--held-out writes every held-out row, so it takes no --json or --limit")
        settings = read_config(config, overrides or [], terminal, to_run=False, stage=stage)
        from surefit.checks.labels import describe_labels
        from surefit.commands.held_out_rows import write_held_out
        from surefit.core.reporter import Reporter
        from surefit.data.preview import preview_example
        from surefit.training.resolve_data import resolve_data
        from surefit.training.run_folder import RunFolder

        *_, corpus = resolve_data(settings, terminal, RunFolder(settings.output))
        terminal.stop_bar()
        if held_out:
            terminal(Note(f"{write_held_out(corpus, held_out.expanduser()):,} held-out rows are written"))
            print(held_out)
            return
        describe_labels(corpus, Reporter([], terminal))
        examples = takewhile(lambda _: not is_discarded(1), corpus.in_file_order())  # stop once `| head` has exited
        if as_json:
            for example in islice(examples, limit):
                line = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
                sys.stdout.write(json.dumps(line | example.extras(), default=str) + "\n")
        else:
            console = Console(highlight=False, soft_wrap=True)
            for example in islice(examples, limit or EXAMPLES_SHOWN):
                console.print(coloured(preview_example(example, corpus.vocabulary.tokenizer)), end="\n\n")
        corpus.report_streams()
