"""What a disk may hold after a power cut, worked out from a real process's system calls.

A write is safe once its file has been synced, and a name once its folder has. Of the rest, each
sector of each write is kept or lost by chance, and each folder keeps only the first of its changes.
"""

import re
from collections import defaultdict
from pathlib import Path

_SECTOR = 512
_CALLS = (
    "openat,write,pwrite64,ftruncate,fsync,fdatasync,sendto,recvfrom,"
    "rename,renameat,renameat2,unlink,unlinkat,mkdir,mkdirat"
)
_LINE = re.compile(r"(\w+)\((.*)\) += (\d+)(?:<(.*)>)?")


def traced(trace):
    """The start of a command line. It holds each call whole, and only those that succeeded."""
    options = "-f", "--seccomp-bpf", "-qq", "-y", "-xx", "-z", "-s", 1 << 24, "-e", "signal=none"
    return "strace", *options, "-e", f"trace={_CALLS}", "-o", trace


def _bytes(escaped):
    return bytes.fromhex(escaped.replace("\\x", ""))


def read_calls(trace):
    """Each is a name, the paths of its descriptors, its strings, its text, and its result."""
    for line in Path(trace).read_text().splitlines():
        if found := _LINE.search(line):
            paths = re.findall(r"\d+<((?:\\x..)*)>", found[2])
            strings = [_bytes(each) for each in re.findall(r'"((?:\\x..)*)"', found[2])]
            text = re.sub(r"\\x..", "", found[2])
            yield found[1], [_bytes(x).decode() for x in paths], strings, text, int(found[3])


class _File:
    def __init__(self):
        self.synced, self.pending, self.position = b"", [], 0

    def content(self, chance=None):
        content = bytearray(self.synced)
        for offset, data in self.pending:
            fate = chance.choice(["kept", "lost", "torn"]) if chance else "kept"
            if fate == "lost":
                continue
            if data is None:
                content[:] = content[:offset].ljust(offset, b"\0")
                continue
            end = offset + len(data)
            content += bytes(max(0, end - len(content)))
            for sector in range(offset - offset % _SECTOR, end, _SECTOR):
                if fate == "kept" or chance.random() < 0.5:
                    low, high = max(sector, offset), min(sector + _SECTOR, end)
                    content[low:high] = data[low - offset : high - offset]
        return bytes(content)


class Disk:
    """Follows the calls of a process that began with no state folder."""

    def __init__(self, root, obeys_sync=True):
        self._root, self._obeys_sync = str(root), obeys_sync
        self._now, self._synced, self._pending = {}, {}, defaultdict(list)
        self.sent, self.heard = defaultdict(bytearray), defaultdict(bytearray)
        """All that has passed on each socket."""

    def _name(self, changes):
        """By path: a `_File`, True for a folder, or None."""
        if any(f"{path}/".startswith(f"{self._root}/") for path in changes):
            self._now |= changes
            self._pending[str(Path(next(iter(changes))).parent)].append(changes)

    def take(self, call):
        name, paths, strings, text, result = call
        file = self._now.get(paths[0]) if paths else None
        if name.startswith(("open", "rename", "unlink", "mkdir")):
            named = [str(Path(*paths[:1], each.decode())) for each in strings]
            file = self._now.get(named[0])
        if name == "openat" and "O_CREAT" in text and file is None:
            self._name({named[0]: _File()})
        elif name == "openat" and "O_TRUNC" in text and file:
            file.pending.append((0, None))
            file.position = 0
        elif name.startswith("rename"):
            self._name({named[0]: None, named[1]: file})
        elif name.startswith(("unlink", "mkdir")):
            self._name({named[0]: name.startswith("mkdir") or None})
        elif name in ("sendto", "recvfrom"):
            (self.sent if name == "sendto" else self.heard)[paths[0]] += strings[0][:result]
        elif name.endswith("sync") and self._obeys_sync:
            for changes in self._pending.pop(paths[0], ()):
                self._synced |= changes
            if isinstance(file, _File):
                file.synced, file.pending = file.content(), []
        elif isinstance(file, _File) and name in ("write", "pwrite64", "ftruncate"):
            at = file.position if name == "write" else int(text.rpartition(" ")[2])
            file.pending.append((at, None if name == "ftruncate" else strings[0][:result]))
            file.position += result * (name == "write")

    def write_remains(self, out, chance=None):
        """With no `chance`, the power stays on."""
        names = dict(self._synced)
        for pending in self._pending.values():
            for changes in pending[: chance.randint(0, len(pending)) if chance else None]:
                names |= changes
        for path, file in sorted(names.items()):
            place = out / Path(path).relative_to(self._root)
            if file is True and place.parent.is_dir():
                place.mkdir()
            elif file and place.parent.is_dir():
                place.write_bytes(file.content(chance))


def published(stream):
    """The topic and payload of each whole MQTT PUBLISH of QoS 1 on a connection."""
    at = 0 if stream[:1] in (b"\x10", b"\x20") else len(stream)
    while at < len(stream):
        kind, size, shift, at = stream[at] >> 4, 0, 0, at + 1
        while at < len(stream):
            size, shift, at = size | (stream[at] & 127) << shift, shift + 7, at + 1
            if stream[at - 1] < 128:
                break
        body, at = bytes(stream[at : at + size]), at + size
        if kind == 3 and len(body) == size > 0:
            end = 2 + int.from_bytes(body[:2])
            yield body[2:end].decode(), body[end + 2 :]
