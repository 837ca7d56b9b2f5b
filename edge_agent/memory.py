"""Keeps a long-running agent small where the C library is glibc, and does nothing elsewhere."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "malloc_trim")


def share_one_heap() -> None:
    """Otherwise each thread gets a heap of its own, and what one frees the others can't use."""
    if _GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)
        # A small model's arrays come from the heap, so that a round faults in no fresh page. A
        # large one's stay out of it, or the holes that they leave slowly spread.
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 19)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 << 20)


def give_back() -> None:
    """Returns freed pages to the system, so that one job's peak does not sit under the next's."""
    if _GLIBC:
        _libc.malloc_trim(0)
