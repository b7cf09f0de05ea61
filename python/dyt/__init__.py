"""Transformers without normalisation: y = weight * tanh(alpha * x) + bias."""

from dyt import functional
from dyt._core import version as __version__
from dyt._core.layer import backend
from dyt.hub import from_pretrained
from dyt.layer import DyT
from dyt.surgery.conversion import convert
from dyt.surgery.fold_planning import plan_fold
from dyt.surgery.folding import fold
from dyt.surgery.planning import init_alpha, plan
from dyt.trained.calibration import calibrate
from dyt.trained.distillation import distill
from dyt.trained.probing import probe
from dyt.training.decay import exempt_from_decay, param_groups
from dyt.training.diagnosis import check
from dyt.training.monitoring import Monitor

__all__ = [
    "DyT",
    "Monitor",
    "__version__",
    "backend",
    "calibrate",
    "check",
    "convert",
    "distill",
    "exempt_from_decay",
    "fold",
    "from_pretrained",
    "functional",
    "init_alpha",
    "param_groups",
    "plan",
    "plan_fold",
    "probe",
]
