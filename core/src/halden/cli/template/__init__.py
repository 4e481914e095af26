"""The files that `halden new-backend` copies."""
