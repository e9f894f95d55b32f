"""The `mixq` command: argument parsing and display."""
