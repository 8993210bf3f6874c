"""Users' files and our own: tables, settings, run folders and safe readers. Nothing here imports torch."""
