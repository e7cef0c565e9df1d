"""Tables and logs in and out, and the stored formats."""
