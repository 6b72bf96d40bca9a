"""The Gram of any corpus inside a budget: a plan, two ways to its tiles, and where they go."""
