"""From many failures to few: groups, their conditions, and shrinking."""
