"""The release of Megatron Core whose surface this package keeps. Our own version is `megatron_npu.__version__`."""

MAJOR = 0
MINOR = 12
PATCH = 1
__version__ = f"{MAJOR}.{MINOR}.{PATCH}"
