"""Lists the calls of our functions that could replace what the patterns found, best first."""
