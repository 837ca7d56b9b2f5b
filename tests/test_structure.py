"""The rules of docs/contributing.md that import-linter, ruff and mypy do not check."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from aggregator.fleet.roster import Device
from aggregator.jobs.records import Participation, Progress, RolloutState, RunState
from aggregator.jobs.releases import Catalogue, ReleaseRecord
from covey.algorithms import ALGORITHMS
from covey.tasks import TASKS

ROOT = Path(__file__).parents[1]
PACKAGES = "covey", "aggregator", "edge_agent", "edge_gateway", "simulations"
SOURCE = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text())
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}
CLASSES = [
    (path, node)
    for path, tree in SOURCE.items()
    for node in tree.body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_each_public_class_has_a_docstring_and_a_name_of_its_own():
    assert [f"{path}: {node.name}" for path, node in CLASSES if not ast.get_docstring(node)] == []
    assert [name for name, n in Counter(node.name for _, node in CLASSES).items() if n > 1] == []


def test_nothing_outside_a_table_tests_the_name_of_a_task_or_an_algorithm():
    def tested(node):
        if isinstance(node, ast.Compare):
            return [node.left, *node.comparators]
        return [node.value] if isinstance(node, ast.MatchValue) else []

    found = [
        f"{path}:{word.lineno}"
        for path, tree in SOURCE.items()
        for node in ast.walk(tree)
        for side in tested(node)
        for word in (side, *getattr(side, "elts", ()))
        if isinstance(word, ast.Constant) and word.value in {*TASKS, *ALGORITHMS}
        if path != "covey/state/migrate.py"  # It knows the names that older formats stored.
    ]
    assert found == []


def test_rounds_gates_and_queries_do_not_know_which_stages_are_on():
    knowing = [
        path
        for path, tree in SOURCE.items()
        if path.startswith(("aggregator/jobs/", "aggregator/fleet/", "edge_agent/jobs/"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and node.attr in ("epsilon", "secure_aggregation", "mask")
    ]
    assert set(knowing) == {"aggregator/jobs/settings.py"}  # It says which edits can apply.


@pytest.mark.parametrize(
    ("folder", "records"),
    [
        ("aggregator/fleet/", [Device]),
        (
            "aggregator/jobs/",
            [Participation, Progress, RolloutState, RunState, Catalogue, ReleaseRecord],
        ),
    ],
)
def test_each_field_of_a_stored_record_has_one_writer(folder, records):
    fields = {name for record in records for name in record.__struct_fields__}
    writers = defaultdict(set)
    for path, tree in SOURCE.items():
        for node in ast.walk(tree) if path.startswith((folder, "edge_gateway/")) else ():
            stores = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stores and node.attr in fields and ast.unparse(node.value) != "self":
                writers[node.attr].add(path)

    assert len(writers) > len(fields) / 2
    assert {name: paths for name, paths in writers.items() if len(paths) > 1} == {}


def test_the_architecture_page_follows_an_update_through_twenty_files_at_most():
    page = (ROOT / "docs" / "architecture.md").read_text()
    way = page.partition("## The way of an update")[2].partition("\n## ")[0]
    steps = re.findall(r"(?m)^\| \d+ \| `(\S+\.py)` \| (.*?) \|", way)

    assert 0 < len({*re.findall(r"`(\S+\.py)`", way)}) <= 20 and steps
    for path, names in steps:
        defined = {getattr(node, "name", "") for node in ast.walk(SOURCE[path])}
        assert set(re.findall(r"\w+", names)) <= defined, path
