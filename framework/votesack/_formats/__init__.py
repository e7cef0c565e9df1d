"""Tables in and out, and the stored formats."""
