"""The systems built on the engine. Each is a folder here, and none imports another."""
