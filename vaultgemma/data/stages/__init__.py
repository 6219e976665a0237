"""The stages of `prepare`, in order: intake, mixing, cleaning, deduplication, grouping and writing."""
