"""`Config` joins the groups of settings, so names are flat everywhere."""

from dataclasses import dataclass, fields

from txl.config.checks import check_combinations
from txl.config.groups.data import DataSettings
from txl.config.groups.device import DeviceSettings
from txl.config.groups.model import ContextSettings, ConventionSettings, ModelSettings
from txl.config.groups.optimizer import OptimizerSettings
from txl.config.groups.run import EvaluationSettings, RunSettings
from txl.config.setting import Setting

GROUPS = (
    DataSettings,
    ModelSettings,
    ContextSettings,
    OptimizerSettings,
    EvaluationSettings,
    RunSettings,
    DeviceSettings,
    ConventionSettings,
)


@dataclass(frozen=True, kw_only=True)
class Config(
    ConventionSettings,
    DeviceSettings,
    RunSettings,
    EvaluationSettings,
    OptimizerSettings,
    ContextSettings,
    ModelSettings,
    DataSettings,
):
    """All the settings of a run. It cannot be built wrong or changed later."""

    def __post_init__(self) -> None:
        for name, declared in SETTINGS.items():
            declared.check(getattr(self, name))
        check_combinations(self)


SETTINGS = {field.name: Setting.of(field) for group in GROUPS for field in fields(group)}
