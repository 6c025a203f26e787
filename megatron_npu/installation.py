"""Which torch, torch_npu, CANN and libraries are installed, and whether they fit. Works without `import torch`."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from megatron_npu.errors import USER_ERROR_STATUS, ConfigError, print_error

# The CANN release that each torch_npu is published for.
CANN_OF_TORCH_NPU = {
    **dict.fromkeys(("2.7.1", "2.8.0"), "8.3.RC1"),
    **dict.fromkeys(("2.7.1.post2", "2.8.0.post2", "2.9.0"), "8.5.0"),
    **dict.fromkeys(("2.7.1.post4", "2.9.0.post2", "2.10.0.post2"), "9.0.0"),
    **dict.fromkeys(("2.7.1.post8", "2.10.0.post4", "2.11.0", "2.12.0"), "9.1.0"),
}
# The same as in pyproject.toml, which pip does not enforce for a checkout or for an extra that was left out.
LOWEST_VERSIONS = {"transformers": "5.1.0", "safetensors": "0.6.1"}
_CANN_VARIABLES = ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")  # its set_env.sh sets both
_CANN_VERSION_FILES = ("*-linux/ascend_toolkit_install.info", "compiler/version.info", "opp/version.info")


def version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def release_of(version: str) -> tuple[int, ...]:
    """(2, 7, 1) for 2.7.1+cpu and for 2.7.1.post4."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def require_version(library: ModuleType, purpose: str) -> None:
    name, found = library.__name__, library.__version__
    if release_of(found) < release_of(lowest := LOWEST_VERSIONS[name]):
        raise ConfigError(
            f"{purpose} needs {name} {lowest} or later, and this is {found}; run: pip install '{name}>={lowest}'"
        )


def cann_home() -> Path | None:
    return next((Path(os.environ[name]) for name in _CANN_VARIABLES if os.environ.get(name)), None)


def cann_version() -> str | None:
    """The version of the CANN whose set_env.sh this shell has sourced."""
    home = cann_home()
    for path in (path for pattern in _CANN_VERSION_FILES for path in home.glob(pattern)) if home else ():
        with contextlib.suppress(OSError):
            if found := re.search(r"^version\s*=\s*(\S+)", path.read_text(errors="replace"), re.I | re.M):
                return found[1]
    return None


def torch_mismatch() -> str | None:
    """A message if torch_npu was built for another version of torch, or else None."""
    torch, extension = version_of("torch"), version_of("torch_npu")
    if torch is None or extension is None or release_of(torch) == release_of(extension):
        return None
    wanted = ".".join(map(str, release_of(extension)))
    return f"torch_npu {extension} needs torch {wanted}, and this is torch {torch}: install a matching pair"


def explain_npu_failure(error: BaseException) -> str:
    """A message that says why torch_npu did not load, and how to fix that."""
    messages, cause = [], error
    while cause is not None:
        messages.append(str(cause).strip().partition("\n")[0])
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    cann = CANN_OF_TORCH_NPU.get(version_of("torch_npu") or "", "")
    fixes = [
        torch_mismatch(),
        f"It needs CANN{' ' + cann if cann else ''}: install that and the driver, then "
        "`source /usr/local/Ascend/ascend-toolkit/set_env.sh` (or that of your CANN) in this shell",
    ]
    return f"torch_npu is installed but does not load ({messages[-1]}). {'. '.join(filter(None, fixes))}"


@contextlib.contextmanager
def explaining_torch_import() -> Iterator[None]:
    """`import torch` imports torch_npu, and fails if that import fails. Turn the failure into a ConfigError."""
    try:
        yield
    except RuntimeError as error:
        if "backend extension: torch_npu" not in str(error):
            raise
        raise ConfigError(
            f"`import torch` fails: {explain_npu_failure(error)}. To run without an NPU, "
            "`export TORCH_DEVICE_BACKEND_AUTOLOAD=0` or `pip uninstall torch_npu`"
        ) from error


def check_torch_npu_for_transformers() -> None:
    """Raise a ConfigError if torch_npu is installed but broken.

    The models of transformers import torch_npu wherever it is installed, whatever TORCH_DEVICE_BACKEND_AUTOLOAD says.
    """
    try:
        if importlib.util.find_spec("torch_npu") is not None:
            importlib.import_module("torch_npu")
    except Exception as error:  # which kind depends on its version, and on what part of CANN is missing
        raise ConfigError(
            f"transformers cannot build a model: {explain_npu_failure(error)}. To run without an NPU, "
            "`pip uninstall torch_npu`"
        ) from error


def exit_unless_torch_imports() -> None:
    """Exit with a clear message if `import torch` fails. Call it before anything else imports torch."""
    try:
        with explaining_torch_import():
            importlib.import_module("torch")
    except ConfigError as error:
        print_error(error)
        sys.exit(USER_ERROR_STATUS)
