"""Reports for people: the terminal summary and the HTML page. They read only stored results."""
