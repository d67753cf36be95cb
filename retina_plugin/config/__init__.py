"""Finding configs, and changing them to suit the options and the data."""
