"""Defines bconv's agents, and saves and loads any agent."""

from bconv.agents.checkpoint import Checkpoint, Stage, export, load, save
from bconv.agents.impala import Bimpala, Impala, ReluImpala, SwigluImpala, make_agent
from bconv.agents.weights import published_state_dict

__all__ = [
    "Bimpala",
    "Checkpoint",
    "Impala",
    "ReluImpala",
    "Stage",
    "SwigluImpala",
    "export",
    "load",
    "make_agent",
    "published_state_dict",
    "save",
]
