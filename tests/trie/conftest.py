import mlx.core as mx
import pytest


@pytest.fixture
def uncompiled():
    """Each compiled fusion costs a call to the C++ compiler on Linux, and these tests build many models."""
    mx.disable_compile()
    yield
    mx.enable_compile()
