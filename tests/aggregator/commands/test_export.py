import json

import onnx
import pytest
from click.testing import CliRunner
from support.logs import job_text

import covey
from aggregator.commands.export import export


@pytest.fixture(scope="module")
def model(pump_logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "job.toml").write_text(job_text(architecture="mlp"))
    return covey.simulate(folder / "job.toml", pump_logs, out=folder / "out", processes=1).model


def run(*words):
    return CliRunner().invoke(export, [*map(str, words)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("name", "flags", "form"),
    [
        ("m.onnx", (), "onnx"),
        ("m", (), "onnx"),
        ("m.h", (), "c"),
        ("M.C", (), "c"),
        ("m", ("--format", "c"), "c"),
        ("m.int8.onnx", (), "int8"),
        ("m.onnx", ("--format", "int8"), "int8"),
    ],
)
def test_a_suffix_chooses_the_format(model, tmp_path, name, flags, form):
    said = json.loads(run(model, "-o", tmp_path / name, *flags, "--json").stdout)

    content = (tmp_path / name).read_bytes()
    assert (said["format"], said["bytes"]) == (form, len(content))
    assert (b"m_predict(" in content, b"DequantizeLinear" in content) == (
        form == "c",
        form == "int8",
    )
    assert form == "onnx" or min(said[x] for x in ("flash_bytes", "ram_bytes", "operations")) > 0


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("-o", "m.tflite"), "writes no .tflite files"),
        (("-o", "m.tflite", "--format", "int8"), "writes no .tflite files"),
        (("-o", "m.h", "--format", "onnx"), "no name for --format onnx"),
        (("-o", "m.onnx", "--format", "c"), "no name for --format c"),
        (("-o", "m.int8.onnx", "--format", "onnx"), "no name for --format onnx"),
        (("-o", "m.h", "--data", "."), "only for int8"),
        (("-o", "m.h", "--release", "2"), "no release"),
        (("-o", "m.int8.onnx", "--data", "absent"), "absent"),
    ],
)
def test_what_can_not_be_meant_is_refused(model, tmp_path, monkeypatch, words, error):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(covey.InputError, match=error):
        run(model, *words)
    assert [*tmp_path.iterdir()] == []


def test_int8_says_what_it_lost_or_that_it_can_not_know(model, pump_logs, tmp_path):
    def operators():
        return {each.op_type for each in onnx.load(out).graph.node}

    said = run(model, "-o", out := tmp_path / "m.int8.onnx", "--data", pump_logs)
    assert "accuracy lost" in said.stdout and "QuantizeLinear" in operators()

    said = run(model, "-o", out)
    assert "only the weights are int8" in said.stderr and "not measured" in said.stderr
    assert "QuantizeLinear" not in operators()
    with pytest.raises(covey.InputError, match="an input of this command"):
        run(model, "-o", model, "--format", "int8")
