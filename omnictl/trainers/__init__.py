"""Ready-made hooks for training libraries. Each module imports the library that it is named after."""
