"""Everything that is written once for all backends: ordering, lifetimes, pooling and failure."""
