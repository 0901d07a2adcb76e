"""The server in each rank, and the writing of an update into the model."""
