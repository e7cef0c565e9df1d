from votesack.io.frames import DECISION as DECISION  # MOVED
from votesack.io.frames import SUFFIXES as SUFFIXES  # MOVED
