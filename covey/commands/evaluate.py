"""`covey evaluate`."""

from pathlib import Path

import click

from covey.commands.options import json_option, print_json, set_option


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("data", type=click.Path(path_type=Path))
@set_option
@json_option
def evaluate(model: Path, data: Path, settings: tuple[str, ...], as_json: bool) -> None:
    """Score a released model on labelled logs.

    DATA is a log or a folder of logs, and is read as the model's job read them. --json gives
    metrics, unknown_classes and notes.
    """
    from covey.commands.progress import working
    from covey.commands.text import metric_rows, print_notes, table
    from covey.evaluation import job_of
    from covey.model import scores_on
    from covey.predictor import Predictor

    predictor = Predictor.from_file(model)
    with working("reading and scoring"):
        metrics, unknown, notes = scores_on(data, predictor, job_of(predictor, settings))
    print_notes(notes)
    if as_json:
        print_json({"metrics": metrics, "unknown_classes": unknown, "notes": notes})
    else:
        click.echo(table(metric_rows(metrics)))
