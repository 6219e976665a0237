"""What is dropped from a corpus, and what is replaced in it. docs/filters.md has the rules.

Read `chain` first: it applies the rules in order, and each rule is one file, or for personal data one folder.
`duplicates` alone compares documents, so the stage `deduplicate` applies it.
"""
