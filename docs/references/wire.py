"""wire.md, from the source of the messages."""

import ast
import inspect
import itertools

from covey import profile
from covey.algorithms import ALGORITHMS
from covey.algorithms.algorithm import SumAlgorithm
from covey.plan import record
from covey.privacy.surveys import SURVEYS
from covey.queries import QUERIES
from covey.wire import answers, fields, instructions, messages, peers, token

OPENING = """\
# The wire protocol

MQTT 3.1.1, QoS 1, clean sessions, with nothing retained and no wills. The protocol is
level-triggered: a device's `Report` says what it holds, and an `Order` says what it should hold and
do. Any message may be lost, repeated or late, as the next one says it all again.

| Topic `cv/FLEET/DEVICE/…` | From | Messages |
|---|---|---|
| `j` | device | `Join` |
| `w` | aggregator | `Welcome` |
| `u` | device | `Report`, `Want`, `Chunk` |
| `d` | aggregator | `Order`, `Want`, `Chunk` |
| `d` | a neighbour | `Superstep`, `Readings` |
| `s`, on a site's broker | a peer | `SitePiece`, `Missing`; and to the device `site`, `Beacon` |

`FLEET` is in the join token. `DEVICE` is the first 9 bytes of the SHA-256 of the device's public
key, in URL-safe base64.

The protocol is not a promised interface: a fleet speaks one version of it at a time. A release that
changes it gives the upgrade step in `CHANGELOG.md`.

A payload is the byte 2, a random 12-byte nonce, and a msgpack array sealed with ChaCha20-Poly1305.
A record is an array: its tag if it has one, then its fields in order. Trailing defaults may be left
out.

Each side has an Ed25519 key, and an X25519 *exchange key* that is derived from the same secret. The
aggregator's are in the join token. Each topic has a key of its own: HKDF-SHA256 of the two sides'
shared secret and both exchange keys, for the purpose `covey seal`, the byte 2 and the topic.

A `Join` has the device's exchange key after its first byte. Inside the seal, a signature of that
key and the topic comes before the array. A device whose token lacks the aggregator's exchange key
first sends the byte 2 alone, and is sent that key, signed. A `Release` is signed as well as sealed,
so a gateway can't make one up.

A device's *settings* are its part of the job: a msgpack map with the job file's keys, less those
that have their defaults. They are read strictly, since a key that an agent skipped might be a
privacy setting. So an agent declines a job that sets a key which is newer than itself, and
`covey status --json` has each agent's `version`.

Each report and order is of one *job*, by its number. A compiled *revision* is a `Plan` and a
`Profile`. It is packed as its size in 4 bytes, then raw LZMA2; or as 4 zero bytes, then the pair.
One that differs from it only in its data settings is the byte 1, then that one's id and the
settings in JSON. An id is the first 4 bytes of a SHA-256: of the settings, of the packed revision,
or of that one's id followed by other data settings.

A payload that starts with the byte 3 is the fleet's chain of keys (`covey/wire/roots.py`), which is
signed and not sealed. It answers a message that was sealed for an earlier key. On your own broker,
an aggregator looks for a copy of itself on the `u` topic of the device `_aggregator_`.

A message from one device to another is the byte 4, the sender's address, and a record that is
sealed between the two, for the topic followed by `/` and that address. A `Beacon` is the byte 5, a
signature and the record.

Under a broker's limit on packets, each message goes as fragments (`covey/wire/fragments.py`). One
starts with the byte 254, log2 of the limit, the message's number in 2 bytes, its own index, and the
count. A device takes the limit from the last message that it was sent.

An object over 8 KiB goes as a `Ref`. The receiver asks for it in chunks of 32 KiB, eight at a time,
and stores them as they come, so a transfer resumes. The aggregator has under 500 chunks on their
way to it at once. A message over 64 KiB, or an object over 512 MiB, is refused.
The files of `covey/codec/` give the format of updates and steps, and those of `covey/privacy/` the
steps of a masked sum.

This page is written by `make references`.
"""


def _cell(node: ast.expr | None) -> str:
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Annotated":
        return _cell(node.slice.elts[0])
    return "`" + ast.unparse(node).replace("|", r"\|") + "`" if node else ""


def _rows(body: list[ast.stmt]) -> list[str]:
    rows = []
    for node, following in itertools.pairwise([*body, None]):
        said = following.value if isinstance(following, ast.Expr) else None
        about = " ".join(said.value.split()) if isinstance(said, ast.Constant) else ""
        if isinstance(node, ast.AnnAssign):
            cells = _cell(node.target), _cell(node.annotation), _cell(node.value), about
        elif isinstance(node, ast.Assign):
            cells = _cell(node.targets[0]), "", _cell(node.value), about
        else:
            continue
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def reference() -> str:
    wire = fields, messages, instructions, answers, peers
    body = [node for each in wire for node in ast.parse(inspect.getsource(each)).body]
    others = (
        token.Token,
        record.Plan,
        record.TensorSpec,
        profile.Summary,
        profile.Profile,
    )
    body += [ast.parse(inspect.getsource(each)).body[0] for each in others]
    lines = [OPENING, "## Types\n", "| Name | Is |", "|---|---|"]
    for node in body:
        if isinstance(node, ast.Assign) and not ast.unparse(node.targets[0]).isupper():
            lines.append(f"| {_cell(node.targets[0])} | {_cell(node.value)} |")
    solved = [each.kind for each in ALGORITHMS.values() if isinstance(each, SumAlgorithm)]
    kinds = ", ".join(f"`{each}`" for each in sorted([*QUERIES, *solved, *SURVEYS]))
    lines += [
        "| `Sketch` | Counts of scores, by bucket. Each is 1.1% wide. |",
        "",
    ]
    lines.append(f"A `Query` is of one of these kinds: {kinds}.\n")
    for node in body:
        if isinstance(node, ast.ClassDef) and (rows := _rows(node.body)):
            tag = "".join(f" (tag {k.value.value})" for k in node.keywords if k.arg == "tag")
            about = [f"{text}\n"] if (text := ast.get_docstring(node)) else []
            lines += [f"## {node.name}{tag}\n", *about, "| Field | Type | Default | Meaning |"]
            lines += ["|---|---|---|---|", *rows, ""]
    return "\n".join(lines)
