"""From halden's IR to machine code, with each work item in a lane of a vector."""
