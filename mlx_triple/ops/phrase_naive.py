"""The phrase search as a loop, which every other path must equal exactly."""

from collections.abc import Sequence


def phrase_match(
    text: Sequence[int], t: int, k: int, buckets: Sequence[int], window: int
) -> list[tuple[int, int, int]]:
    """The (position, length, following token) of the k best matches of position t, or (0, 0, 0) for none."""
    found = []
    for j in range(max(t - window, 0), t):
        common = 0
        while common <= min(j, buckets[-1] - 1) and text[j - common] == text[t - common]:
            common += 1
        if common >= buckets[0]:
            found.append((max(bucket for bucket in buckets if bucket <= common), j))
    best = [(j - t, length, text[j + 1]) for length, j in sorted(found, reverse=True)[:k]]
    return best + [(0, 0, 0)] * (k - len(best))
