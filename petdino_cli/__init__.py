"""The `petdino` command. Each subcommand parses, calls the library and shows the result."""
