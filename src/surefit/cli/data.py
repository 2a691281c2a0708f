import json
import signal
import sys
from collections.abc import Iterable
from itertools import groupby, islice
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from surefit.cli.reporting import ConfigFile, Overrides, reported
from surefit.config import load_config
from surefit.data.examples import IGNORED, Example
from surefit.events.terminal import printable

EXAMPLES_SHOWN = 3


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print input_ids and labels, a line for each example.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="How many examples: 3, or all with --json.")] = None,
) -> None:
    """Show the training examples as the model sees them."""
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` ends the command quietly
    with reported() as terminal:
        settings = load_config(config, overrides or [])
        from surefit.training.preparing import prepare

        prepared = prepare(settings, terminal)
        terminal.stop_bar()
        examples = prepared.corpus.in_file_order()
        if as_json:
            for example in islice(examples, limit):
                line = {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
                sys.stdout.write(json.dumps(line) + "\n")
        else:
            _show(islice(examples, limit or EXAMPLES_SHOWN), prepared.vocabulary.tokenizer)
        prepared.corpus.report_streams()


def _show(examples: Iterable[Example], tokenizer: Any) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for example in examples:
        heading = f"{example.place}: {example.tokens} tokens, {example.supervised()} supervised ⟦like this⟧"
        console.print(Text(printable(heading), style="bold"))
        ids, labels = example.input_ids.tolist(), example.labels.tolist()
        if example.encoder_decoder:
            ids, labels = ids + labels, [IGNORED] * len(ids) + labels
        text = Text()
        for supervised, pairs in groupby(zip(ids, labels, strict=True), key=lambda pair: pair[1] != IGNORED):
            words = printable(tokenizer.decode([token for token, _ in pairs]))
            text.append(f"⟦{words}⟧" if supervised else words, style="green" if supervised else "")
        console.print(text, end="\n\n")
