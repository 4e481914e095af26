"""Records what devices and threads do, and writes it as a trace."""
