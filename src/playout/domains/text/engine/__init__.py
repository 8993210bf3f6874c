"""Running a Hugging Face model quickly: scoring without padding, and sampling from a KV cache."""
