import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_triple import make_config
from mlx_triple.models import gated_delta
from mlx_triple.models.cache import NO_STATE

ROOT = Path(__file__).parents[2]


def test_the_page_trains_its_hybrid(tmp_path, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "building.md").read_text(), re.DOTALL)
    assert program.count("\n") < 40
    (tmp_path / "book.txt").write_text((ROOT / "tests" / "fixtures" / "text.txt").read_text() * 20)
    monkeypatch.chdir(tmp_path)
    mx.random.seed(0)
    exec(program, {})
    first, _, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first < 4


@pytest.mark.parametrize(("batch", "heads", "size"), [(2, 3, 5), (16, 2, 128)], ids=["as given", "regrouped"])
def test_gated_delta_follows_its_rule(batch, heads, size):
    mx.random.seed(0)
    layer = gated_delta.Layer(make_config("gated-delta", d_model=6, heads=heads, state_dim=size))
    projected = mx.random.normal((batch, 5, heads * (4 * size + 2)))
    x = np.array(projected, np.float64).reshape(batch, 5, heads, -1)
    sigmoid = 1 / (1 + np.exp(-x - np.pad(layer.gate_bias, [(0, 0), (4 * size, 0)])))
    q, k, v, z = np.split((x * sigmoid)[..., :-2, None], 4, axis=-2)
    q, k = (part / np.sqrt((part**2).sum(axis=-2, keepdims=True) + size * 1e-6) for part in (q, k))
    memory, expected = np.zeros((batch, heads, size, size)), []
    for t in range(5):
        memory = memory * sigmoid[:, t, :, -1, None, None]
        memory += sigmoid[:, t, :, -2, None, None] * (v[:, t] - memory @ k[:, t]) @ k[:, t].swapaxes(-1, -2)
        y = memory @ q[:, t]
        expected.append(
            (y / np.sqrt((y**2).mean(axis=-2, keepdims=True) + 1e-5) * z[:, t]).reshape(batch, -1)
        )
    np.testing.assert_allclose(
        layer.mix(projected, NO_STATE), np.stack(expected, axis=1), rtol=1e-4, atol=1e-4
    )
