#!/usr/bin/python3
"""Prints the files of the modules that the program ceph loads, and compiles the Python ones into a directory."""
import contextlib
import importlib
import io
import pathlib
import py_compile
import runpy
import sys

# The standard library imports these only when it needs them, as it does to report an error.
LATE = ["encodings.ascii", "encodings.idna", "encodings.latin_1", "locale", "textwrap", "traceback", "warnings"]

out = pathlib.Path(sys.argv[1])
sys.argv = ["ceph", "--version"]
with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
    runpy.run_path("/usr/bin/ceph", run_name="__main__")
for name in LATE:
    importlib.import_module(name)

for path in sorted({getattr(module, "__file__", None) or "" for module in list(sys.modules.values())}):
    if path.startswith("/usr/lib/"):
        print(path)
        if path.endswith(".py"):
            py_compile.compile(path, cfile=f"{out}{path}c", doraise=True)
