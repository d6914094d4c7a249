"""Finds the parts of a block in a graph, by what they compute. Nothing here changes a graph."""
