"""The entry point of all benchmarks: `python benchmarks NAME [ARGUMENTS]`."""

import ast
import os
import sys
from pathlib import Path


def benchmarks() -> dict[str, Path]:
    scripts = sorted(Path(__file__).parent.glob("[!_]*.py"))
    return {path.stem: path for path in scripts if '"__main__"' in path.read_text("utf-8")}


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or [""]
    if script := benchmarks().get(name):
        os.execv(sys.executable, [sys.executable, script, *arguments])
    print("usage: python benchmarks NAME [--help]\n")
    for known, script in benchmarks().items():
        about = ast.get_docstring(ast.parse(script.read_text("utf-8"))) or ""
        print(f"{known:16}{about.splitlines()[0]}")
    sys.exit(0 if name in ("", "-h", "--help") else 2)
