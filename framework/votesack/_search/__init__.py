"""One search: its incumbent, its clock, and what may be claimed of it."""
