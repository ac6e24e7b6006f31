"""A model as attacks see it, and the search that every attack runs on."""
