"""`covey check`: can this model be trained?"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.commands.options import json_option, print_json, set_option

if TYPE_CHECKING:
    from covey.compiler.report import CheckReport


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--freeze",
    multiple=True,
    metavar="PATTERN",
    help="Leave these tensors as they are, as model.freeze does. May be repeated.",
)
@click.option(
    "--plan",
    "plan_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the training step to this ONNX file, to look at in Netron.",
)
@set_option
@json_option
def check(
    model: Path,
    freeze: tuple[str, ...],
    plan_file: Path | None,
    settings: tuple[str, ...],
    as_json: bool,
) -> None:
    """Say whether a model can be trained, and what it will take.

    MODEL is an ONNX file, or a job file (.toml), whose architecture is then checked against its
    windows. Lists the tensors, the memory of a training step, and each node that has no gradient.
    Exits 1 if the model can't be trained.

    --json gives trainable, parameters, frozen, tensors, unsupported, must_freeze, memory_bytes,
    min_onnxruntime and fault.
    """
    import json

    from covey.compiler.report import examine_file, examine_job
    from covey.errors import InputError
    from covey.job_file import load_job, named_files
    from covey.outputs import write_output
    from covey.plan import render_step

    if model.suffix.lower() == ".py":
        raise InputError(
            f"{model} takes its sizes from a job",
            f"Run: covey check job.toml --set model.architecture={model}",
        )
    if freeze:
        settings += (f"model.freeze={json.dumps(freeze, ensure_ascii=False)}",)
    if model.suffix.lower() == ".toml":
        job = load_job(model, settings)
        if job.train.serve_only:
            raise InputError(
                f"{model} is valid, but serve-only, so it has no model to train",
                "`covey propose` checks each model that you give it.",
            )
        (report, plan), inputs = examine_job(job), [model, *named_files(job).values()]
    else:
        (report, plan), inputs = examine_file(model, settings), [model]
    if plan and plan_file:
        try:
            write_output(plan_file, render_step(plan), "check", "--plan", inputs=inputs)
        except OSError as error:
            raise InputError(
                f"can't write {plan_file}: {error.strerror}", "Choose another --plan."
            ) from None
    if as_json:
        print_json(report)
    else:
        _show(model, report)
    raise SystemExit(0 if report.trainable else 1)


def _show(model: Path, report: "CheckReport") -> None:
    width = max((len(tensor.name) for tensor in report.tensors), default=0)
    for tensor in report.tensors:
        click.echo(f"{tensor.name:{width}}  {tensor.role:9}  {' × '.join(map(str, tensor.shape))}")
    if report.tensors:
        click.echo(f"\n{report.parameters:,} weights to train, {report.frozen:,} frozen")
    for each in report.unsupported:
        harmless = "" if each.blocks else " (no obstacle: nothing below it is trained)"
        click.echo(f'Node "{each.node}" ({each.operator}): {each.reason}{harmless}')
    if report.memory_bytes is not None:
        memory = f"{report.memory_bytes / 1e6:,.1f} MB"
        click.echo(f"About {memory} for a step of {report.batch_size}, beyond the agent's own")
        if report.split:
            click.echo(f"But {report.split}")
        click.echo(f"{model} can be trained, on onnxruntime {report.min_onnxruntime} or later.")
        return
    why = report.fault or ("" if report.unsupported else "it has no free weights")
    click.echo(f"{model} can't be trained{why and ': '}{why}.")
    if report.must_freeze:
        click.echo(f"  To train the rest, freeze: {', '.join(report.must_freeze)}")
