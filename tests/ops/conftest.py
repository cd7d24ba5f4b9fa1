import pytest

from mlx_triple.ops import dispatch


@pytest.fixture(params=["plain", "kernels"])
def path(request):
    if request.param == "kernels":
        request.getfixturevalue("kernels")
        yield
    else:
        with dispatch.force("plain"):
            yield
