"""The built-in passes, each in a file or a folder of its own."""
