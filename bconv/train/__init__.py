"""Trains agents by PPO or by imitation, and keeps each run in a folder.

Start reading at `run.py`, which opens a run, and `trainer.py`, which makes one update.
"""
