"""Prompts, conversations and labels: from users' files to the tokens that a model sees."""
