"""Reading labels: a reader for each format, one record type, joining, splits and checks."""
