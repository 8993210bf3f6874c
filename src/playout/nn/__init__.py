"""Networks that serve more than one domain."""
