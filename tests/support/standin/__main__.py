import os
import sys

from . import environment

gpu, *arguments = sys.argv[1:]
os.execve(sys.executable, [sys.executable, *arguments], environment(gpu))
