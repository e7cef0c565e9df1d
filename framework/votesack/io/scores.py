from votesack.io.layout import UNRATED as UNRATED  # MOVED
from votesack.io.votes import MARKS as MARKS  # MOVED
