"""Labels from people: the page that asks for them, and training that asks while it learns."""
