"""Fixtures that run the Metal text, and the rule that CI may not skip a test that uses them."""

import contextlib
import os
import sys

import pytest

REQUIRED = "MLX_TRIPLE_REQUIRE_KERNEL_TESTS"

# The fixtures import MLX late: pytest loads this file before conftest.py has set its environment.


@pytest.fixture(scope="session")
def emulator():
    """The emulator itself, also where there is a GPU."""
    from . import toolchain
    from .device import Emulator

    if not toolchain.CLANG:
        pytest.skip("the Metal emulator needs clang++")
    with contextlib.closing(Emulator()) as device:
        yield device


@pytest.fixture(scope="session")
def nvrtc():
    """The module that compiles launches for an NVIDIA GPU, which need not be present."""
    from . import nvrtc

    if not nvrtc.toolkit():
        pytest.skip("the CUDA compile check needs the NVIDIA packages of the test extra")
    return nvrtc


@pytest.fixture
def kernels(request):
    """Ops run their kernels, on the GPU if there is one and otherwise in the emulator.

    The self-check is off, because it would hide a broken kernel behind the plain path.
    """
    import mlx.core as mx

    from mlx_triple.ops import dispatch, launch

    with contextlib.ExitStack() as stack:
        if not launch.platform():
            stack.enter_context(launch.redirect(request.getfixturevalue("emulator").launch))
            mx.disable_compile()
            if not os.environ.get("MLX_DISABLE_COMPILE"):
                stack.callback(mx.enable_compile)
        stack.enter_context(dispatch.force("unchecked"))
        yield launch.platform()


def pytest_collection_modifyitems(config, items):
    """The stand-ins for a GPU need Linux's clang and NVIDIA's packages. A Mac has the real thing."""
    if sys.platform != "linux":
        stand_ins = [item for item in items if {"emulator", "nvrtc"} & set(item.fixturenames)]
        config.hook.pytest_deselected(items=stand_ins)
        items[:] = [item for item in items if item not in stand_ins]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    runs_kernels = {"kernels", "emulator", "nvrtc"} & set(getattr(item, "fixturenames", ()))
    if report.skipped and runs_kernels and os.environ.get(REQUIRED) == "1":
        report.outcome = "failed"
        report.longrepr = f"{REQUIRED}=1 forbids skipping a kernel test: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report
