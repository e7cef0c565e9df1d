"""From logs to the two tables: finding files, joining their answers, and pricing them."""
