from .ablation import Ablation as Ablation, ablate as ablate
from .actions import action_spectra as action_spectra, split_decision as split_decision
from .circuit import Circuit as Circuit, find_circuit as find_circuit
from .concepts import (
    cheese_examples as cheese_examples,
    maze_examples as maze_examples,
    mouse_examples as mouse_examples,
    movement_examples as movement_examples,
)
from .eigenfilters import ProbeFilters as ProbeFilters, probe_filters as probe_filters
from .examples import Examples as Examples, played_frames as played_frames
from .interventions import intervene as intervene, record as record, substitute as substitute
from .layers import layer_names as layer_names
from .maze_sets import MazeSource as MazeSource
from .pairs import (
    portray_pair as portray_pair,
    score_pair as score_pair,
    score_pairs as score_pairs,
)
from .passes import activations as activations, layer_input as layer_input
from .play import play_edited as play_edited
from .probes import Probe as Probe, fit_probe as fit_probe, probe_layers as probe_layers
from .protocol import Study as Study, run_study as run_study
from .steering import measure_steering as measure_steering, steer as steer
from .study_plan import StudyPlan as StudyPlan
from .targets import ablated as ablated
