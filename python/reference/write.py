"""Writes the reference of the installed `coracle` package into a folder, with pdoc."""

import inspect
import sys
from pathlib import Path

import coracle
import pdoc

MODULES = ["distributed", "errors", "fft", "linalg", "models", "torch"]


def show_what_private_modules_define() -> None:
    """pdoc leaves out what is imported or inherited from a private module: most of the API."""
    public = {name: it for name, it in vars(coracle).items() if not name.startswith("_")}
    names = [name for name, it in public.items() if not inspect.ismodule(it)]
    # The classes come first, and not after the hundreds of ops.
    names.sort(key=lambda name: (not inspect.isclass(public[name]), name))
    vars(coracle)["__all__"] = names + MODULES
    for base in coracle.Tensor.__bases__:
        for name, method in vars(base).items():
            if not name.startswith("_") and name not in vars(coracle.Tensor):
                setattr(coracle.Tensor, name, method)


def main() -> None:
    show_what_private_modules_define()
    pdoc.render.configure(docformat="restructuredtext", show_source=False)
    pdoc.pdoc("coracle", output_directory=Path(sys.argv[1]))


if __name__ == "__main__":
    main()
