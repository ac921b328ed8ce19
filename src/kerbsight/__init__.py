"""Turn labeled road images into a fast, accurate object detector.

__init__.pyi lists the public names. Each is imported on first use, so detection never loads torch.
"""

import os

import lazy_loader

# These libraries read the variables on import, and would otherwise send telemetry.
for _variable in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK"):
    os.environ.setdefault(_variable, "1")
# By default, torch's OpenMP threads spin 100 times as long, which is several times slower on shared cores.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

_import_attribute, _, _names = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version(__name__)
    return _import_attribute("evaluate" if name == "eval" else name)


def __dir__() -> list[str]:
    return [*_names, "eval", "__version__"]
