"""Documents from files, data sets and Python records. Read `reading` first. No message quotes a text or an id."""
