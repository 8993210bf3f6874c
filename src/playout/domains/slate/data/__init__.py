"""From log files to tensors."""
