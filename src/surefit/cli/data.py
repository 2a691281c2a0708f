import json
import sys
from itertools import islice, takewhile
from typing import Annotated

import typer

from surefit.cli.exit_status import exit_on_error
from surefit.cli.options import ConfigFile, Overrides, StageType

EXAMPLES_SHOWN = 3


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print input_ids and labels, one example a line.")] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="How many to show. Default: 3, or all with --json.")] = None,
    stage: StageType = None,
) -> None:
    """Show the training examples as the model sees them."""
    from rich.console import Console

    from surefit.commands.load_config import read_config
    from surefit.core.std_streams import is_discarded
    from surefit.core.terminal import coloured

    with exit_on_error() as terminal:
        settings = read_config(config, overrides or [], terminal, to_run=False, stage=stage)
        from surefit.data.preview import preview_example
        from surefit.training.resolve_data import resolve_data
        from surefit.training.run_folder import RunFolder

        *_, corpus = resolve_data(settings, terminal, RunFolder(settings.output))
        terminal.stop_bar()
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
