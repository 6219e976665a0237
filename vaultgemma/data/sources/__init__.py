"""Documents from files and from TFDS. Messages name a file and a line, and never quote text, ids or field names."""
