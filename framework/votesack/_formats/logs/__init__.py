"""From logs to the two tables: finding, ledger, naming, joining, judging, prices, returns and layout."""
