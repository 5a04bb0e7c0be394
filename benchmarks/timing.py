"""Interleaved timing, and reporting a ratio against its target."""

import time
from statistics import median


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(label, ours, peer, target, rounds=9):
    """Print the median times and their ratio; return whether the ratio meets the target."""
    first = seconds(ours)
    peer()
    times = [(seconds(ours), seconds(peer)) for _ in range(rounds)]
    mine, theirs = (median(column) for column in zip(*times, strict=True))
    ratio = theirs / mine
    print(
        f"{label:44s} first {first:5.2f} s  warm {1e3 * mine:7.2f} ms  peer {1e3 * theirs:8.2f} ms"
        f"  ratio {ratio:6.1f}  {'ok' if ratio >= target else f'BELOW {target}'}",
        flush=True,
    )
    return ratio >= target
