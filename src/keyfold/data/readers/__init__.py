"""One reader a format. Each returns a `Source`; none resizes, splits or matches classes."""
