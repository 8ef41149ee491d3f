"""One file a command: it parses, launches and prints."""
