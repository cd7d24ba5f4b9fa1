"""Digests of the files' contents, remembered so that a second start need not read them."""

import hashlib
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from filelock import FileLock

from ..errors import UserError
from ..support.storage import read_json, write_json
from .cache import cache_folder
from .sources import Source

# A file's times prove nothing while it is younger than a tick of the coarsest file system clock.
SETTLED_NANOSECONDS = 2_000_000_000


def fingerprint(sources: Sequence[Source]) -> dict[str, str]:
    """The SHA-256 of each file, by name."""
    key = json.dumps([str(source.path.absolute()) for source in sources])
    memo = cache_folder("digests") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    with FileLock(memo.with_suffix(".lock")):
        known: dict[str, str] = {}
        with suppress(OSError, UserError):
            known = read_json(memo)
        digests, settled = {}, {}
        for source in sources:
            status, now = source.path.stat(), time.time_ns()
            # The change time moves with every write, even if the modification time is put back.
            stamp = (
                f"{source.name} {status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            )
            digests[source.name] = known.get(stamp) or _digest(source)
            if now - status.st_ctime_ns > SETTLED_NANOSECONDS:
                settled[stamp] = digests[source.name]
        if settled != known:
            write_json(memo, settled)
    return digests


def _digest(source: Source) -> str:
    with source.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """What differs between two sets of fingerprints, in words. Moving or touching a file changes nothing."""
    if list(before.values()) == list(now.values()):
        return ""
    old, new = set(before.values()), set(now.values())
    found = [f"{name} has changed" for name in before if now.get(name, before[name]) != before[name]]
    found += [f"{name} is gone" for name in before if name not in now and before[name] not in new]
    found += [f"{name} is new" for name in now if name not in before and now[name] not in old]
    return "; ".join(found[:5]) or "the files come in another order or number"


def recognise(saved: Mapping[str, str], sources: Sequence[Source]) -> dict[str, Source]:
    """For each of the `saved` fingerprints, by its name, the source with that content, if there is one."""
    now = fingerprint(sources)
    same = {source.name: source for source in sources if saved.get(source.name) == now[source.name]}
    spare = defaultdict(list)
    for source in reversed(sources):
        if source.name not in same:
            spare[now[source.name]].append(source)
    return {
        name: same.get(name) or spare[digest].pop()
        for name, digest in saved.items()
        if name in same or spare[digest]
    }
