"""A gallery over HTTP, with its page."""
