"""A file for each command, with the function that runs it. `records/` has its options."""
