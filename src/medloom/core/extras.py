"""Optional parts, whose packages are installed on request."""

from importlib.util import find_spec

from medloom.core.errors import UserError

MODULES = {"onnx": ("onnx", "onnxruntime", "onnxscript")}


def require_extra(extra: str, purpose: str) -> None:
    if missing := [name for name in MODULES[extra] if find_spec(name) is None]:
        raise UserError(
            f"{purpose} needs the extra `{extra}`, medloom[{extra}]. "
            f"Add it with: pip install {' '.join(missing)}"
        )
