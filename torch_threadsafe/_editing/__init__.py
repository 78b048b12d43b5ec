"""Changes to attributes and to functions' code that can be undone. Nothing here knows about threads."""
