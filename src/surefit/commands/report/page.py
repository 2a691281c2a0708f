"""Renders the report. Jinja escapes every value, and the page's security policy lets only its own two scripts run."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from surefit.checkpoint.atomic import write_text
from surefit.commands.report import charts
from surefit.commands.report.records import differences, records_of, worst_first
from surefit.core.diagnoses import Diagnosis
from surefit.data.run_files import is_report
from surefit.evaluation import verdict
from surefit.evaluation.ranking import rank


def write_report(runs: Sequence[Path], path: Path) -> None:
    records = records_of(runs)
    if os.path.lexists(path) and not (path.is_file() and (is_report(path) or not path.stat().st_size)):
        raise Diagnosis("output-in-use", f"{path} exists, and is not a report", help="name another file with -o")
    ranking = rank({record.name: each for record in records for each in record.evaluations[:1] if each["held_out"]})
    order = [each.name for each in ranking.ranks] if ranking else []
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("page.html.jinja").render(
        runs=records,
        best_first=sorted(records, key=lambda record: [*order, record.name].index(record.name)),
        ranking=ranking,
        worst_first=worst_first,
        verdict=verdict,
        curves=charts.curves(records),
        phases=charts.time_by_phase(records),
        differences=differences(records),
        plotly=get_plotlyjs(),
        nonce=secrets.token_hex(16),
    )
    page = page.encode(errors="backslashreplace").decode()  # a model's answer may hold half a character
    write_text(path, page, makes_folder=True)
