"""Interleaved timing, and reporting a ratio against its target."""

import time
from statistics import median


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compare(label, ours, peer, target, rounds=7):
    """Print median times and ratios; return whether the warm ratio meets the target.

    In each round both run twice. The second run is warm, and the first, which finds the caches
    full of the other's work, gives the "switched" ratio.
    """
    first = seconds(ours)
    peer()
    times = [[seconds(call) for call in (ours, ours, peer, peer)] for _ in range(rounds)]
    switched, warm, peer_switched, peer_warm = map(median, zip(*times, strict=True))
    ratio = peer_warm / warm
    print(
        f"{label:32s} first {first:4.1f} s  warm {1e3 * warm:6.1f} ms"
        f"  peer {1e3 * peer_warm:6.1f} ms  ratio {ratio:5.1f}"
        f"  switched {peer_switched / switched:5.1f}"
        f"  {'ok' if ratio >= target else f'BELOW {target}'}",
        flush=True,
    )
    return ratio >= target
