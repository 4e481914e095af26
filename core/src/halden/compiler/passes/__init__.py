"""The middle end: from the front end's IR to what an emitter translates node by node."""
