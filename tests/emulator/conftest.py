import sys

# These test the stand-ins for a GPU, which need Linux's clang and NVIDIA's packages. A Mac has the real thing.
collect_ignore = [] if sys.platform == "linux" else ["test_calibration.py", "test_faults.py", "test_cuda.py"]
