"""Finds llama.cpp's programs."""

import shutil

INSTALL_ADVICE = "Install llama.cpp, as with `brew install llama.cpp` or `conda install -c conda-forge llama.cpp`."


def find_program(name: str) -> str | None:
    """Returns the path of one of llama.cpp's programs, such as `llama-server`, or None if it isn't on the PATH."""
    return shutil.which(name)
