"""The games that agents play: ProcGen's, Gymnasium's, and mazes that can be read and edited.

Nothing outside this package imports a ProcGen package.
"""
