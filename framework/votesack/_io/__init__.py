"""Reading users' tables. Cells are read as text and then validated, since type inference corrupts labels."""
