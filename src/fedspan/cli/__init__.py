"""The `fedspan` command. It parses and prints, and imports the rest only when it runs."""
