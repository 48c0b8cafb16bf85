"""Tells a private name that has moved in torch or Lightning from a fault of the script's, or of ours."""

from __future__ import annotations

import sys
import traceback

TESTED = {"torch": "2.9 to 2.14", "lightning": "2.5 to 2.6", "pytorch_lightning": "2.5 to 2.6"}


def misfit(package: str, problem: str) -> str:
    version = getattr(sys.modules.get(package), "__version__", "of an unknown version")
    way_out = "" if package == "torch" else ", or add --no-lightning"
    return (
        f"{package} {version} lacks something private that safelaunch relies on ({problem}). "
        f"safelaunch knows {package} {TESTED[package]}; upgrade safelaunch, or install one of those{way_out}"
    )


def explain(error: BaseException) -> str | None:
    """If the error is such a name's: it arose in an adapter, or in an import of torch by a module of ours."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    place = next((name for name in reversed(modules) if not name.startswith("importlib")), "")
    if not place.startswith("safelaunch.") or place.endswith(
        (".warm", ".importhooks")
    ):  # the script's imports pass these
        return None
    kinds = (AttributeError, ImportError, TypeError) if ".launcher." in place else (AttributeError, ImportError)
    imports_torch = isinstance(error, ImportError) and (error.name or "").startswith("torch.")
    if not imports_torch and not (place.endswith("_adapter") and isinstance(error, kinds)):
        return None
    lightning = "lightning" if "lightning" in sys.modules else "pytorch_lightning"
    return misfit(lightning if place.endswith("lightning_adapter") else "torch", f"{type(error).__name__}: {error}")
