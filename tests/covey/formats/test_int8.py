import re

import numpy as np
import onnx
import pytest
from plans import compiled, random_batches, run_model
from support.fleet import Fleet, proposal
from support.gateways import GatewayHost
from support.logs import make_job

from aggregator.controls import Calibrate
from aggregator.jobs.findings import FleetRanges
from aggregator.monitoring.lineage import read_model
from covey.datasets import open_dataset
from covey.errors import InputError
from covey.formats import int8
from covey.formats.conversion import to_int8
from covey.formats.trace import Trace
from covey.plan import render_model
from covey.queries.ranges import peak_sums, ranges_from


@pytest.mark.parametrize("name", ["cnn", "mlp", "tcn", "gru", "lstm", "transformer"])
def test_a_network_shrinks_and_answers_as_before(name):
    model = render_model(*compiled(name, rows=40), {})
    trace, [(windows, _)] = Trace(model, "m.onnx"), random_batches([50], rows=40)
    small = int8.quantise(trace, dict.fromkeys(int8.activations(trace), (-6.0, 6.0)))

    onnx.checker.check_model(small, full_check=True)
    before, after = (run_model(each, windows)[0] for each in (model, small))
    assert len(small) < 0.4 * len(model) and 0 < np.abs(before - after).max() < 0.04


def test_operations_and_memory_are_counted():
    trace = Trace(render_model(*compiled("logistic", rows=40), {}), "m.onnx")
    cost, readings = trace.footprint(), 40 * 3
    # To normalise, the product, its bias and the softmax; and a window beside its next form.
    assert cost.operations == 2 * readings + 4 * readings + 4 + 4
    assert cost.ram_bytes == 2 * 4 * readings


def test_a_model_with_nothing_to_quantise_is_refused():
    with pytest.raises(InputError, match="no layer of 128 float32 weights"):
        to_int8(render_model(*compiled("logistic", rows=4), {}), "m.onnx", None)


def ranges_of(fleet):
    records = fleet.aggregator.records
    model = read_model(records)
    tensors = int8.activations(Trace(model, "m.onnx"))
    reply = fleet.control(Calibrate("1", fleet.status.release, tuple(tensors), 60))
    if reply.fix is None:
        fleet.until(lambda: records.get("stats/1", FleetRanges))
    return model, tensors, reply, records.get("stats/1", FleetRanges)


@pytest.mark.parametrize("way", ["plain", "masked", "behind a gateway"])
def test_the_fleets_ranges_are_those_of_its_pooled_windows(way, pump_logs):
    masks = ["privacy.secure_aggregation=true", "privacy.min_group=3"] * (way == "masked")
    fleet = Fleet(job := make_job(*masks, architecture="mlp"))
    token = GatewayHost(fleet.aggregator, "site").token() if "gateway" in way else None
    for folder in sorted(pump_logs.iterdir()):
        fleet.add(folder.name, folder, token)

    model, tensors, _, found = ranges_of(fleet.finish())

    parts = (open_dataset(each, job).train for each in pump_logs.iterdir())
    expected = ranges_from(sum(peak_sums(model, tensors, job, each) for each in parts), tensors)
    assert found.ranges == {name: pytest.approx(x, abs=1e-3) for name, x in expected.items()}
    assert found.ranges[tensors[1]][0] == 0  # After a ReLU.


def test_under_epsilon_no_device_is_asked(pump_logs):
    private = 'privacy.classes=["idle","run","stall"]', "privacy.epsilon=8", "release.rule=always"
    units = "privacy.normalisation={flow=[12,2],heat=[307,14]}"
    fleet = Fleet(make_job(*private, units, architecture="mlp"), pump_logs).finish()
    assert "outside the budget" in ranges_of(fleet)[2].text


def test_it_ships_through_a_proposal(pump_logs):
    fleet = Fleet(make_job(architecture="mlp"), pump_logs).finish()
    made = to_int8(read_model(fleet.aggregator.records), "m.onnx", pump_logs)
    assert abs(made.accuracy_lost) < 0.01 < made.before["accuracy"]

    number = fleet.control(proposal(fleet.core.run, made.content)).facts["release"]

    fleet.until(lambda: set(fleet.serving().values()) == {number})
    served = onnx.load_from_string(read_model(fleet.aggregator.records))
    assert "QuantizeLinear" in {each.op_type for each in served.graph.node}


def test_a_few_wild_readings_do_not_widen_the_ranges(pump_logs, tmp_path):
    fleet = Fleet(job := make_job(architecture="mlp"), pump_logs).finish()
    model = read_model(fleet.aggregator.records)
    tensors = int8.activations(Trace(model, "m.onnx"))
    lines = (clean := pump_logs / "pump-0" / "log.csv").read_text().splitlines()
    lines[50:54] = [re.sub(",[^,]*", ",32767", line, count=1) for line in lines[50:54]]
    (wild := tmp_path / "log.csv").write_text("\n".join(lines))

    before, after = (
        ranges_from(peak_sums(model, tensors, job, open_dataset(each, job).train), tensors)
        for each in (clean, wild)
    )

    assert after == {name: pytest.approx(x, rel=0.1) for name, x in before.items()}
