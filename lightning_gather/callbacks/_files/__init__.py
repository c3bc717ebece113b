"""Turns the collected rows of all ranks into one file, in bounded memory."""
