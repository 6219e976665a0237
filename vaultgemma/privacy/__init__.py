"""The mechanism, and everything that makes its epsilon true. docs/privacy.md walks through it."""
