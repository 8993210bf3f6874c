"""Talking to clang. The launcher runs on these modules, so they import only the standard library."""
