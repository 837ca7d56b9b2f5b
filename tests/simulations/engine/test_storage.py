import random
import tracemalloc

from covey.events import Save
from covey.state.records import MemoryStore
from simulations.engine import storage
from simulations.engine.storage import BlobStore, DeviceDisk, SwapFile


def test_stores_that_share_a_small_blob_store_behave_as_separate_dictionaries(monkeypatch):
    monkeypatch.setattr(storage, "RESIDENT_BYTES", 20_000)
    chance, shared = random.Random(0), BlobStore()
    values = [None, b"", b"small", *(chance.randbytes(3000) for _ in range(30))]
    pairs = [(DeviceDisk(shared), MemoryStore()) for _ in range(10)]
    for _ in range(5000):
        ours, oracle = chance.choice(pairs)
        save = Save({chance.choice("abcd"): chance.choice(values)})
        ours.apply(save)
        oracle.apply(save)
        key = chance.choice("abcd")
        assert (ours.get(key), ours.names("")) == (oracle.get(key), oracle.names(""))
    for ours, _ in pairs:
        ours.wipe()
    assert shared.resident_bytes == 0


def test_idle_residuals_leave_memory_and_shared_weights_are_kept_once(monkeypatch):
    monkeypatch.setattr(storage, "RESIDENT_BYTES", 1_000_000)
    shared = BlobStore()
    stores = [DeviceDisk(shared) for _ in range(300)]
    tracemalloc.start()
    for index, store in enumerate(stores):
        store.apply(Save({"weights": bytes(100_000), "residual": index.to_bytes(100_000)[::-1]}))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()

    assert held < 2_000_000
    assert stores[1].get("residual")[0] == 1
    assert stores[0].get("weights") is stores[-1].get("weights")


def test_the_swap_file_gives_back_each_string_and_uses_freed_room_again():
    chance, file, held = random.Random(0), SwapFile(), {}
    for _ in range(5000):
        content = chance.randbytes(chance.randrange(1, 3000))
        held[file.write(content)] = content
        if len(held) > 20:
            place = chance.choice([*held])
            assert file.read(place) == held.pop(place)
            file.free(place)
    assert file.size < 200_000  # Of 7.5 MB that were written.
