"""Many runs at once: studies, their reports, and searches for settings."""

from asyncrl.study.grid import Result, run_study
from asyncrl.study.reporting.summary import report
from asyncrl.study.reporting.tables import Report
from asyncrl.study.tuning import Tuned, tune

__all__ = ["Report", "Result", "Tuned", "report", "run_study", "tune"]
