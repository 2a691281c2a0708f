"""Fine-tune language models: a run either trains the model you asked for, or stops soon and says why."""

from surefit.api import check, train
from surefit.config import Config
from surefit.diagnoses import Diagnosis
from surefit.training.summary import Plan, Summary

__all__ = ["Config", "Diagnosis", "Plan", "Summary", "check", "train"]
