"""Did a change make a kernel worse? Two runs or two revisions, compared."""
