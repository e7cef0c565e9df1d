from votesack.io.table import open_table as open_table  # MOVED
