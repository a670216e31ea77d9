import safetensors.torch
from scipy.special import expit

from dropnet.runs.run_folder import read_run
from dropnet.runs.weights import read_network


def network_scores(run, model, crops):
    """The scores of the run's network, with the model folder's weights loaded strictly."""
    network = read_network(run, read_run(run))
    network.load_state_dict(safetensors.torch.load_file(model / "weights.safetensors"))
    return expit(network.predict(crops))
