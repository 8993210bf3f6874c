"""Models of people's clicks: fitting, comparing and simulating them."""
