"""The step compiled for TPUs that are not attached."""
