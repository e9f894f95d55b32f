"""Output folders: which files in them are ours, and how all of those are replaced at once."""
