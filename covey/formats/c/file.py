"""The C file: its constants, its one array of RAM, and the function that predicts."""

import json
import math
import re
import textwrap
from collections.abc import Iterator, Mapping

from covey.formats.c.index import ravel
from covey.formats.c.operators import RULES
from covey.formats.c.writer import TooCostlyError, Writer, argument, c_type, literal
from covey.formats.trace import Footprint, Trace
from covey.predictor import CLEAR, THRESHOLD

_LEAST_LIMIT = 32
_SLOWEST = 4
"""To save RAM, it may take up to so many times the operations."""
_BYTES_A_STATEMENT, _BYTES_OF_LIBM = 16, 4000
"""About what GCC's -Os makes of them for a Cortex-M4."""
_ABOUT = """\
/* Written by covey export. C99, with no heap: include it in one source file, and link with -lm.
 *
 * {name}_predict() takes one window: {upper}_WINDOW rows, oldest first, each with a value for
 * every one of {name}_channels, in the units of the logs. It is not reentrant.
 */
#ifndef {upper}_H
#define {upper}_H

#include <math.h>
#include <stdint.h>
"""


def write_c(trace: Trace, stem: str) -> tuple[bytes, Footprint]:
    """Its public names start with `stem`. Of several ways, it has the least RAM × operations."""
    name = re.sub(r"^(?![a-z])", "model_", re.sub(r"[^a-z0-9]+", "_", stem.lower()[:40]))
    ways = [_compile(trace, math.inf, math.inf)]
    limit = 1 << (max(ways[0].arrays.values(), default=1) - 1).bit_length()
    while (limit := limit // 2) >= _LEAST_LIMIT:
        try:
            ways.append(_compile(trace, limit, _SLOWEST * min(x.operations for x in ways)))
        except TooCostlyError:
            break
    best = min(ways, key=lambda way: _footprint(way).ram_bytes * way.operations)
    return "\n".join(_lines(best, name)).encode(), _footprint(best)


def _compile(trace: Trace, limit: float, budget: float) -> Writer:
    c = Writer(trace, RULES, limit, budget)
    for output in trace.answers:
        with c.loops(c.shape(output)) as at:
            target = f"{argument(trace, output)}[{ravel(at, c.shape(output))}]"
            c.line(f"{target} = {c.read(output, at)};", 0)
    return c


def _places(c: Writer) -> dict[str, int]:
    """Where each array starts. Two share their room if no statement needs both."""
    uses: dict[str, list[int]] = {}
    for at, statement in enumerate(c.body):
        for array in re.findall(r"\ba\d+\b", statement):
            uses.setdefault(array, []).append(at)
    places: dict[str, int] = {}
    for array in sorted(uses, key=lambda each: -c.arrays[each]):
        first, last, start = uses[array][0], uses[array][-1], 0
        for other in sorted(places, key=places.__getitem__):
            overlaps = uses[other][0] <= last and first <= uses[other][-1]
            if overlaps and places[other] < start + c.arrays[array]:
                start = max(start, places[other] + c.arrays[other])
        places[array] = start
    return places


def _work_size(c: Writer) -> int:
    return max((start + c.arrays[array] for array, start in _places(c).items()), default=0)


def _footprint(c: Writer) -> Footprint:
    """The RAM includes the caller's inputs and outputs."""
    tables = sum(values.nbytes for _, values in c.tables.values())
    ends = sum(c.trace.values[name].nbytes for name in (*c.trace.inputs, *c.trace.answers))
    code = _BYTES_A_STATEMENT * c.statements + _BYTES_OF_LIBM
    return Footprint(tables + code, 4 * _work_size(c) + ends, c.operations)


def _lines(c: Writer, name: str) -> Iterator[str]:
    trace, upper = c.trace, name.upper()
    yield _ABOUT.format(name=name, upper=upper)
    yield from _described({x.key: x.value for x in trace.model.metadata_props}, name)
    parameters = [
        f"{'const ' * (tensor in trace.inputs)}{c_type(value.dtype)} "
        f"{argument(trace, tensor)}[{value.size}]"
        for tensor in (*trace.inputs, *trace.answers)
        for value in [trace.values[tensor]]
    ]
    for tensor in (*trace.inputs, *trace.answers):
        size = trace.values[tensor].size
        yield f"#define {upper}_{argument(trace, tensor).upper()}_SIZE {size}"
    head = f"void {name}_predict({', '.join(parameters)})"
    yield f"\n{head};\n\n{head} {{"
    for table, values in c.tables.values():
        numbers = ", ".join(literal(each).strip("()") for each in values)
        yield f"  static const {c_type(values.dtype)} {table}[{values.size}] = {{"
        yield textwrap.fill(numbers, 100, initial_indent=" " * 4, subsequent_indent=" " * 4)
        yield "  };"
    if size := _work_size(c):
        yield f"  static float work[{size}];"
    yield from (f"  float *const {array} = work + {at};" for array, at in _places(c).items())
    yield from (f"  (void){argument(trace, tensor)};" for tensor in trace.inputs)
    yield textwrap.indent("\n".join(c.body), "  ")
    yield "}\n\n#endif\n"


def _described(metadata: Mapping[str, str], name: str) -> Iterator[str]:
    data, upper = json.loads(metadata.get("covey.data", "{}")), name.upper()
    numbers = {
        "RELEASE": json.loads(metadata.get("covey.release", "null")),
        "WINDOW": data.get("window"),
        "SAMPLING_PERIOD": data.get("sampling_period"),
        "RATE": data.get("rate"),
        "THRESHOLD": json.loads(metadata.get(THRESHOLD, "null")),
        "CLEAR": json.loads(metadata.get(CLEAR, "null")),
    }
    for key, number in numbers.items():
        if isinstance(number, int | float):
            yield f"#define {upper}_{key} {literal(number)}"
    for key in ("channels", "classes"):
        if texts := json.loads(metadata.get(f"covey.{key}", "[]")):
            yield f"#define {upper}_{key.upper()} {len(texts)}"
            yield f"const char *const {name}_{key}[] = {{{', '.join(map(_quoted, texts))}}};"


def _quoted(text: str) -> str:
    """In octal, anything that could end the string or make a trigraph."""
    plain = re.sub(rb"[^\w .+-]", lambda x: b"\\%03o" % x[0][0], text.encode(errors="replace"))
    return f'"{plain.decode()}"'
