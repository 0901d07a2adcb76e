"""gRPC plumbing, shared by every client and server."""
