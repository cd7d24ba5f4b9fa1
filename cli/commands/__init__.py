"""One small file a command: each parses, calls the library and prints."""
