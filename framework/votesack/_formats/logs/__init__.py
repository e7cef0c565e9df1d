"""From logs to the two tables: finding, then the ledger, naming, joining, judging, prices and layout."""
