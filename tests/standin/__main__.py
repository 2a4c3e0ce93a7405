"""`python tests/standin COMMAND...` runs a command with the stand-in as its GPU."""

import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

import standin

standin.driver()
os.execvp(sys.argv[1], sys.argv[1:])
