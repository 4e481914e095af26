"""Turns array values into plain IR: into variables if they are small, else spread over a group.

The front end writes each whole-array operation as loops over a local array, which are right as
they stand, and describes them in `nests`. `lowering` gives the order of the steps from there.
"""
