"""Takes what each step returns, and finds the place of its rows in one process's order."""
