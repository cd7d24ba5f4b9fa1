import mlx.core as mx
import pytest

from mlx_triple import UserError
from mlx_triple.ops import empty_memory, topk_retrieve

IDS = mx.zeros((2, 5), mx.int32)
GOOD = {
    "queries": mx.ones((2, 5, 4)),
    "keys": mx.ones((7, 4)),
    "values": mx.ones((9, 3)),
    "k": 2,
    "key_ids": IDS,
    "value_ids": IDS,
}
NO_IDS = {"key_ids": None, "value_ids": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must be a whole number"),
        ({"queries": mx.ones((5, 4))}, r"queries must have shape \(B, T, D\)"),
        ({"keys": mx.ones((7, 5))}, r"keys must have shape \(K, 4\); got \(7, 5\)"),
        ({"keys": mx.ones((0, 4))}, "keys must have shape"),
        ({"values": mx.ones((9, 3), mx.int32)}, "values must be float32"),
        ({"value_ids": None}, "value_ids is missing"),
        ({"key_ids": IDS[:, :4]}, r"key_ids must have shape \(2, 5\)"),
        ({"key_ids": IDS.astype(mx.float32)}, "key_ids must be integers"),
        ({"mask": mx.ones((5,), mx.bool_)}, "mask must have shape"),
        ({"memory": empty_memory(2, 7, 3)}, r"memory must have shape \(2, 7, 2\)"),
        ({"memory": (mx.zeros((2, 7, 2)),) * 2}, "two int32 arrays"),
        (NO_IDS, r"without ids, keys must have shape \(2, 5, 4\)"),
        ({**NO_IDS, "memory": empty_memory(2, 7, 2)}, "needs key_ids and value_ids"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises(UserError, match=message):
        topk_retrieve(**{**GOOD, **change})


def test_no_steps_leave_the_memory_as_it_is():
    memory = empty_memory(2, 7, 2)
    steps = {"queries": mx.ones((2, 0, 4)), "key_ids": IDS[:, :0], "value_ids": IDS[:, :0]}
    out, after = topk_retrieve(**{**GOOD, **steps}, memory=memory)
    assert out.shape == (2, 0, 3)
    assert after is memory
