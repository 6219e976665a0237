"""What is dropped from a corpus, and what is replaced in it. docs/filters.md has the rules."""
