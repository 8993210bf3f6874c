"""The HTML report: one file with no script, which asks nothing of the network.

`records` reads runs, `page` and `comparison` say what a page holds, and `charts` draws it.
Charts are written as HTML and SVG directly, so that their text keeps its size at any width.
"""
