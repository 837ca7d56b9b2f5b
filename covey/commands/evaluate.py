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

    DATA is a log or a folder of logs, and is read as the model's job read them.
    """
    from covey import evaluation
    from covey.commands.progress import reading_logs, working
    from covey.commands.text import metric_rows, print_notes, table
    from covey.datasets import open_dataset
    from covey.evaluation import job_of
    from covey.predictor import Predictor
    from covey.sensors import logs_out_of_range

    predictor = Predictor.from_file(model)
    job = job_of(predictor, settings)
    with reading_logs():
        dataset = open_dataset(data, job, held_out=0)
    with working("scoring"):
        metrics = evaluation.evaluate(predictor, job, dataset.train)
    outside = logs_out_of_range(dataset.train, job.data, predictor.profile)
    print_notes((*dataset.notes, *evaluation.caveats(job, metrics)))
    print_notes([f"{data}: {outside}"] if outside else [])
    if as_json:
        print_json({"metrics": metrics})
    else:
        click.echo(table(metric_rows(metrics)))
