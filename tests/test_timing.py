import itertools

import mlx.core as mx
import pytest

from mlx_triple.support import timing
from mlx_triple.support.timing import Contender, evaluating, interleave


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the jobs advance."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    return now


def job_taking(clock, seconds, log, name):
    durations = iter(seconds)

    def job(count):
        log.append((name, count))
        clock[0] += count * next(durations)

    return Contender(lambda: job)


def test_jobs_take_turns_and_the_warm_up_is_not_counted(clock):
    log = []
    contenders = [job_taking(clock, [100, 1, 9, 2], log, "a"), job_taking(clock, [100, 4, 4, 4], log, "b")]
    a, b = interleave(contenders, 3)
    assert "".join(name for name, _ in log) == "ab" + "ab" + "ba" + "ab"
    assert (a.median, a.spread, b.median, b.spread) == (2, 4, 4, 0)


def test_a_quick_job_is_repeated_within_a_sample(clock):
    log = []
    (found,) = interleave([job_taking(clock, itertools.repeat(2**-10), log, "a")], 2)
    assert [count for _, count in log] == [1, 1, 52, 52]
    assert found.median == 2**-10


def test_a_peak_holds_a_jobs_own_arrays_and_no_others():
    def holding(count):
        array = mx.ones(count, mx.uint8)
        mx.eval(array)
        return evaluating(mx.sort, array[:1000]) if count < 10**7 else evaluating(mx.negative, array)

    large, small = interleave([Contender(lambda n=n: holding(n)) for n in (10**7, 10**6)], 1)
    assert 2 * 10**7 <= large.peak_memory_bytes < 3.1 * 10**7
    assert 10**6 <= small.peak_memory_bytes < 2 * 10**6
