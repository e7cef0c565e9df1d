from votesack.plugin.reader import Entries as Entries  # MOVED
from votesack.plugin.reader import Entry as Entry  # MOVED
from votesack.plugin.reader import Setup as Setup  # MOVED
