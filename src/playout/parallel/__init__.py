"""Work on several threads, processes or machines. Nothing here imports torch."""
