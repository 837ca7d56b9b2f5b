import pytest
from click.testing import CliRunner
from support.fleet import Fleet
from support.logs import make_job

from aggregator.monitoring.lineage import read_model
from covey.commands.evaluate import evaluate
from covey.commands.predict import predict


@pytest.mark.parametrize("command", [evaluate, predict])
def test_readings_far_outside_what_was_learned_get_a_note(command, pump_logs, tmp_path):
    model, log = tmp_path / "model.onnx", tmp_path / "log.csv"
    model.write_bytes(read_model(Fleet(make_job(), pump_logs).finish().aggregator.records))

    def notes(data):
        return CliRunner().invoke(command, [str(model), str(data)], catch_exceptions=False).stderr

    log.write_text(
        "time,flow,heat,state\n" + "".join(f"{n / 10},1e6,300,idle\n" for n in range(99))
    )
    assert notes(log).count('"flow" is out of range') == 1
    assert "out of range" not in notes(pump_logs / "pump-0")
