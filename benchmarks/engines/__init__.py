"""The engine's process. It answers the trainer's calls over a pipe; only omnictl's own traffic goes by gRPC."""
