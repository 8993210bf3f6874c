"""`playout inline tune`: searching the decisions of particular code, for the smallest linked file."""
