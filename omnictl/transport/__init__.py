"""The ways in which bytes get from a sender's process into a worker's."""
