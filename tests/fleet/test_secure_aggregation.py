"""Whole fleets under masks, in virtual time."""

import json

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.fleet import Fleet
from support.logs import make_job, write_fleet, write_log

from aggregator.controls import Stats
from aggregator.core import Edited
from aggregator.jobs.findings import StatsResult
from aggregator.monitoring.lineage import read_model
from aggregator.monitoring.privacy import read_privacy
from covey.errors import InputError
from covey.events import Publish
from covey.faults import Code, Fault
from covey.predictor import Predictor
from covey.wire.answers import Decline, FaultCode, Keys, Scores, Shares, Update
from covey.wire.instructions import MaskingStep, Train, Unmask, masking_bytes
from covey.wire.messages import Order, Report
from edge_agent.jobs.work import ServingNews
from edge_agent.settings import parse_requirement

MASKS = "privacy.secure_aggregation=true"
NUMBERS = 'data.channels=["flow"]', "data.target=heat", "model.task=regress"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Six devices, with more rows on each than on the last."""
    folder = tmp_path_factory.mktemp("six")
    for index in range(6):
        write_log(folder / f"pump-{index}" / "log.csv", index, rows=120 + 20 * index)
    return folder


def job(*settings, **shape):
    return make_job(*settings, **{"devices": 6} | shape)


def weights(fleet):
    return fleet.core.run.history.weights(fleet.core.run.rounds.progress.head)


def answers(fleet, name=None):
    return [report.answer for report in fleet.sent(Report, name) if report.answer]


def test_lossless_masked_rounds_give_the_plain_model(logs):
    plain = Fleet(job("compression.ratio=1"), logs).finish()
    masked = Fleet(job("compression.ratio=1", MASKS), logs).finish()

    ours, theirs = masked.core.run.revisions.first.profile, plain.core.run.revisions.first.profile
    assert (ours.classes, ours.class_counts) == (theirs.classes, theirs.class_counts)
    assert ours.mean + ours.scale == pytest.approx(theirs.mean + theirs.scale, rel=1e-5)
    np.testing.assert_allclose(weights(masked), weights(plain), atol=2e-4)
    assert masked.lineage[-1].metrics == pytest.approx(plain.lineage[-1].metrics, rel=1e-3)
    assert set(masked.serving().values()) == {1}
    privacy = read_privacy(masked.aggregator.records)
    assert (privacy.group, privacy.neighbours, privacy.threshold) == (6, 5, 3)
    assert read_privacy(plain.aggregator.records) is None


def test_no_message_says_anything_of_one_devices_data(logs, tmp_path):
    fleet = Fleet(job(MASKS, "compression.update_bytes=40"), logs)
    fleet.until(lambda: fleet.round == 1)
    fleet.devices["pump-0"].feed(ServingNews(drift=Fault(Code.READS_HIGHER, ("heat",))))
    odd = fleet.add("odd", write_log(tmp_path / "log.csv", labels=("angina", "asthma", "gout")))
    fleet.finish()

    assert fleet.lineage[-1].metrics["accuracy"] > 0.9
    assert not [
        each for each in fleet.world.wire if b"stall" in each.payload and "/u" in each.topic
    ]
    for report in fleet.sent(Report):
        assert report.summary is None and report.windows in (None, (1, 1))
        assert not (report.drift and report.drift.names) and not isinstance(report.answer, Scores)
        if isinstance(report.answer, Update):
            assert (report.answer.examples, report.answer.loss) == (0, 0)
    assert fleet.device("pump-0").drift and fleet.device("odd").reason == Code.WITHHELD.sentence
    assert any("angina" in each for each in odd.notices)


@pytest.mark.parametrize("lost", [Keys, Shares, Update])
def test_a_round_recovers_from_drop_outs_at_each_step(lost, logs):
    """One device goes silent at the step, and another just as it should help to unmask."""
    settings = "compression.ratio=1", "train.deadline=20", "release.rule=always"
    fleet = Fleet(job(MASKS, *settings, rounds=1), logs)
    fleet.until(lambda: fleet.core.run.revisions.first)
    first, second, gone = fleet.address("pump-0"), fleet.address("pump-1"), set()

    def lose(address, message):
        if address == first and isinstance(getattr(message, "answer", None), lost):
            gone.add(first)
        if address == second and isinstance(getattr(message, "instruction", None), Unmask):
            gone.add(second)
        return address in gone

    fleet.world.lose = lose
    fleet.until(lambda: fleet.round == 1)
    plain = Fleet(job(*settings, rounds=1), logs)
    plain.until(lambda: plain.core.run.revisions.first)
    plain.cut_off("pump-0")
    plain.until(lambda: plain.round == 1)

    assert gone == {first, second} and "merged 5 of 6" in " ".join(fleet.notices)
    np.testing.assert_allclose(weights(fleet), weights(plain), atol=2e-4)


def test_below_the_threshold_no_share_is_asked_for_and_the_round_is_tried_again(logs):
    fleet = Fleet(job(MASKS, "train.deadline=20", rounds=1), logs)
    fleet.until(lambda: fleet.core.run.revisions.first)
    fleet.world.wire.clear()
    gone = {fleet.address(f"pump-{index}") for index in range(3)}
    fleet.world.lose = lambda address, message: (
        address in gone and isinstance(getattr(message, "answer", None), Update)
    )
    fleet.until(lambda: fleet.core.run.rounds.progress.failures)

    assert "fewer than 3 of its 5 neighbours" in fleet.status.waiting and fleet.round == 0
    assert not [order for order in fleet.sent(Order) if isinstance(order.instruction, Unmask)]
    fleet.world.lose = lambda address, message: False
    assert fleet.finish().round == 1


def test_a_sparse_graph_gives_the_same_sum(tmp_path):
    many = write_fleet(tmp_path, devices=24, rows=40)
    settings = "compression.ratio=1", "release.rule=always", "release.stages=[]"
    masked = Fleet(job(MASKS, "privacy.dropouts=0.1", *settings, rounds=1, devices=24), many)
    plain = Fleet(job(*settings, rounds=1, devices=24), many)
    np.testing.assert_allclose(weights(masked.finish()), weights(plain.finish()), atol=2e-4)
    assert read_privacy(masked.aggregator.records).neighbours == 12


@pytest.mark.parametrize(
    ("settings", "architecture"),
    [
        ((*NUMBERS, "train.method=ridge", "optimiser.l2=0.01", "release.rule=always"), "linear"),
        (("data.target=heat", "model.task=forecast", "train.method=gradient"), "linear"),
        (("train.method=scaffold",), "logistic"),
    ],
)
def test_other_methods_match_their_plain_runs(settings, architecture, logs):
    rounds = 1 if "train.method=ridge" in settings else 3
    plain, masked = (
        Fleet(
            job("compression.ratio=1", *settings, *more, rounds=rounds, architecture=architecture),
            logs,
        )
        for more in ((), (MASKS,))
    )
    np.testing.assert_allclose(weights(masked.finish()), weights(plain.finish()), atol=3e-4)


def test_an_anomaly_threshold_comes_from_the_summed_sketches(logs):
    text = ("model.task=anomaly", "compression.ratio=1", "release.rule=always")
    found = []
    for more in ((), (MASKS,)):
        made = job(*text, *more, architecture="pca")
        made = replace(made, data=replace(made.data, target=None))
        model = Predictor(read_model(Fleet(made, logs).finish().aggregator.records))
        found.append(float(model.metadata["covey.threshold"]))
    assert found[1] == pytest.approx(found[0], rel=0.1)


def test_statistics_are_summed_under_masks_and_never_of_a_small_cohort(logs):
    spreads = []
    for more in ((), (MASKS,)):
        fleet = Fleet(job(*more, rounds=1))
        for folder in sorted(logs.iterdir()):
            fleet.add(folder.name, folder, tags={"line": str(folder.name == "pump-0")})
        fleet.finish().control(Stats("q", "heat", None, (0.5,), 10, (250.0, 350.0), 60))
        fleet.until(lambda fleet=fleet: fleet.aggregator.records.get("stats/q", StatsResult))
        spreads.append(fleet.aggregator.records.need("stats/q", StatsResult).spread)
    assert spreads[1].counts == spreads[0].counts and spreads[1].rows == 3060
    assert (
        "privacy.min_group is 3"
        in fleet.control(Stats("r", "heat", "line=True", (), 10, None, 60)).text
    )


def test_long_and_many_class_names_take_a_larger_table(tmp_path):
    labels = [f"état n° {index} " + "x" * 40 for index in range(3)]
    fleet = Fleet(job(MASKS, devices=3), write_fleet(tmp_path, rows=60, labels=labels))
    fleet.until(lambda: fleet.core.run.revisions.first)
    assert list(fleet.core.run.revisions.first.profile.classes) == labels


def test_what_the_job_says_is_not_asked(logs):
    given = (
        'privacy.classes=["run", "idle", "stall"]',
        "privacy.normalisation={flow=[12,2], heat=[300,9]}",
    )
    fleet = Fleet(job(MASKS, *given), logs)
    fleet.until(lambda: fleet.core.run.revisions.first)
    profile = fleet.core.run.revisions.first.profile
    assert (profile.mean, profile.scale) == ((12, 300), (2, 9)) and not answers(fleet)
    model = Predictor(read_model(fleet.finish().aggregator.records))
    assert json.loads(model.metadata["covey.classes"]) == ["idle", "run", "stall"]


@pytest.mark.parametrize("settings", [(), (MASKS,)])
def test_an_owner_can_require_masks_and_a_least_group(settings, logs):
    fleet = Fleet(job(*settings), logs)
    fleet.add("wary", logs / "pump-0", least_group=5)
    fleet.finish()
    assert not answers(fleet, "wary") and not any(r.summary for r in fleet.sent(Report, "wary"))
    assert "privacy.min_group = 5" in fleet.device("wary").reason
    assert fleet.serving()["wary"] == 1

    willing = Fleet(job(MASKS, "privacy.min_group=5"), logs)
    willing.add("wary", logs / "pump-0", least_group=5)
    assert willing.finish().device("wary").updates["merged"] == 4


def test_a_device_under_masks_declines_a_plain_task(logs):
    fleet = Fleet(job(MASKS), logs).finish()
    device = fleet.core.fleet.roster.by_name["pump-0"]
    plain = Train(10**6, 5, fleet.core.run.rounds.progress.head, 0.1, 1000)
    order = Order(device.sent + 1, device.boots[-1], device.heard, instruction=plain)
    topic = fleet.devices["pump-0"].core.session.inbox
    fleet.world.publish(Publish(topic, fleet.world.seal(topic, order)))
    fleet.wait(5)
    assert answers(fleet, "pump-0")[-1] == Decline(10**6, FaultCode(Code.ONLY_MASKED))


def test_an_edit_cannot_switch_masks_off(logs):
    fleet = Fleet(job(MASKS), logs)
    fleet.until(lambda: fleet.round == 1)
    fleet.aggregator.feed(Edited(job()))
    assert "not applied: privacy.secure_aggregation" in fleet.finish().status.notes[0]
    assert all(each.examples == 0 for each in answers(fleet) if isinstance(each, Update))


def test_a_byte_budget_foresees_each_step(logs):
    fleet = Fleet(job(MASKS, rounds=1), logs).finish()
    asked = {
        order.instruction.id: order.instruction
        for order in fleet.sent(Order, "pump-0")
        if order.instruction
    }
    for answer in answers(fleet, "pump-0"):
        if isinstance(step := asked[answer.id], MaskingStep):
            size = len(msgspec.msgpack.encode([step, answer]))
            assert abs(size - masking_bytes(step)) < 30


def test_a_requirement_is_read_or_refused():
    texts = None, "secure-aggregation", "secure_aggregation=20"
    assert [parse_requirement(text) for text in texts] == [0, 3, 20]
    for text in ("", "privacy", "secure-aggregation=2", "secure-aggregation=x"):
        with pytest.raises(InputError, match="not a requirement"):
            parse_requirement(text)


def test_a_device_says_in_its_own_log_which_labels_the_model_lacks(pump_logs):
    classes = 'privacy.classes=["idle", "run", "stal"]'
    fleet = Fleet(make_job("privacy.secure_aggregation=true", classes), pump_logs)
    fleet.until(lambda: fleet.round == 1)
    assert "its windows that are labelled stall are left out" in " ".join(
        fleet.devices["pump-0"].notices
    )
    assert "stall" not in repr(fleet.status)
