"""Transformers without normalisation: y = weight * tanh(alpha * x) + bias."""

from dyt import functional
from dyt._core import version as __version__
from dyt.folding.folding import fold
from dyt.folding.planning import plan_fold
from dyt.hub.loading import from_pretrained
from dyt.layer import DyT
from dyt.ops.backend import backend
from dyt.post_training.calibration import calibrate
from dyt.post_training.converter.restoration import restore_norms
from dyt.post_training.distillation import distill
from dyt.post_training.probing import probe
from dyt.report.training_figures import plot_alphas, plot_curves
from dyt.surgery.adoption import adopt
from dyt.tasks.evaluation import evaluate
from dyt.training.controlling import control
from dyt.training.conversion import convert
from dyt.training.decay import exempt_from_decay, param_groups
from dyt.training.diagnosis import check
from dyt.training.monitoring import Monitor
from dyt.training.planning import init_alpha, plan
from dyt.training.restarting import restart

__all__ = [
    "DyT",
    "Monitor",
    "__version__",
    "adopt",
    "backend",
    "calibrate",
    "check",
    "control",
    "convert",
    "distill",
    "evaluate",
    "exempt_from_decay",
    "fold",
    "from_pretrained",
    "functional",
    "init_alpha",
    "param_groups",
    "plan",
    "plan_fold",
    "plot_alphas",
    "plot_curves",
    "probe",
    "restart",
    "restore_norms",
]
