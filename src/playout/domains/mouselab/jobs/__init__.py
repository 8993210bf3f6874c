"""What the commands do. Each job takes its config and gives a table. None of them needs torch."""
