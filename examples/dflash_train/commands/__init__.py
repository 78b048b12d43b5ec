"""One module a command. Each has ``add_parser(subparsers)`` and imports torch only once it runs."""
