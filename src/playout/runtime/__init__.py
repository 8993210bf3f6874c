"""What every domain shares and what needs no torch: errors, seeds, files, tables, shards, run folders."""
