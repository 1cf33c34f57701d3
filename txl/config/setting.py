"""How one setting is declared: its default, its help and the values that it allows."""

from dataclasses import dataclass, field
from typing import Any

from txl.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Rule:
    """What the schema knows of a setting besides its type and default."""

    help: str
    choices: tuple[object, ...] = ()
    least: float | None = None
    above: float | None = None
    below: float | None = None
    most: float | None = None
    free: bool = False  # it cannot alter a run's losses, so it may change when the run resumes

    def check(self, name: str, value: Any) -> None:
        if value is None:
            return
        if self.choices and value not in self.choices:
            allowed = ", ".join(map(str, self.choices))
            raise InputError(f"{name} is {value!r}. Choose one of: {allowed}.")
        for number in value if isinstance(value, tuple) else (value,):
            # Written as "not within" so that NaN fails too.
            if self.least is not None and not number >= self.least:
                raise InputError(f"{name} is {number}. It must be at least {self.least}.")
            if self.above is not None and not number > self.above:
                raise InputError(f"{name} is {number}. It must be above {self.above}.")
            if self.below is not None and not number < self.below:
                raise InputError(f"{name} is {number}. It must be below {self.below}.")
            if self.most is not None and not number <= self.most:
                raise InputError(f"{name} is {number}. It must be at most {self.most}.")


def setting(default: Any, help: str, **rule: Any) -> Any:
    """A dataclass field whose `metadata["rule"]` is a `Rule`."""
    return field(default=default, metadata={"rule": Rule(help=help, **rule)})
