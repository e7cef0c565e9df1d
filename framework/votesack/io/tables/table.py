from votesack.data.sheet import Expected as Expected  # MOVED
from votesack.io.files import lines_of as lines_of  # MOVED
from votesack.io.files import refuse_oversize as refuse_oversize  # MOVED
from votesack.io.frames import values_of as values_of  # MOVED
from votesack.io.table import TableSource as TableSource  # MOVED
