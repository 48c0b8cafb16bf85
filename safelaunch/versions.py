"""Tells a private name that has moved in torch or a framework from a fault of the script's, or of ours."""

from __future__ import annotations

import sys
import traceback

from .frameworks import INTEGRATIONS, frameworks

_TESTED_TORCH = "2.9 to 2.14"
_PASSING_IMPORTS_ON = (".warm", ".importhooks", ".origins")  # the script's own imports go through these


def _misfit(package: str, tested: str, error: BaseException) -> str:
    version = getattr(sys.modules.get(package), "__version__", "of an unknown version")
    return (
        f"{package} {version} lacks something private that safelaunch relies on ({type(error).__name__}: {error}). "
        f"safelaunch knows {package} {tested}; upgrade safelaunch, or install one of those"
    )


def explain(error: BaseException) -> str | None:
    """A message for an error that arose in an adapter, or as a module of ours imported torch. None for any other."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    place = next((name for name in reversed(modules) if not name.startswith("importlib")), "")
    if not place.startswith("safelaunch.") or place.endswith(_PASSING_IMPORTS_ON):
        return None
    kinds = (AttributeError, ImportError, TypeError) if ".launcher." in place else (AttributeError, ImportError)
    imports_torch = isinstance(error, ImportError) and (error.name or "").startswith("torch.")
    if not imports_torch and not (place.endswith("_adapter") and isinstance(error, kinds)):
        return None
    for framework in frameworks() if place.startswith(INTEGRATIONS) and place.endswith("_adapter") else ():
        if place.startswith(f"{INTEGRATIONS}.{framework.name}."):
            package = next((name for name in framework.packages if name in sys.modules), framework.packages[0])
            return f"{_misfit(package, framework.tested_versions, error)}, or add --no-{framework.name}"
    return _misfit("torch", _TESTED_TORCH, error)
