"""Shows the bench's results: the terminal table, index.html, junit.xml and a comparison."""
