"""The options that say how to quantize, checked against each other."""

from dataclasses import dataclass, replace

from mixq_onnx.ops import DYNAMIC
from mixq_onnx.quantization.budget import Budget
from mixq_onnx.quantization.planning.choice import Choice, Outliers
from mixq_onnx.quantization.planning.plan import EFFORTS, Plan
from mixq_onnx.quantization.planning.schemes import DEFAULT_SCHEME, MIXED_SCHEMES
from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True)
class Request:
    scheme: str | None
    outliers: Outliers
    group_size: int | None
    dynamic_outliers: bool
    effort: str | None
    max_kl: float | None
    min_cosine: float | None
    rotate: bool | None = None
    """None rotates where that pays."""

    def __post_init__(self) -> None:
        choice = self._choice
        choice.check_values(flag)
        if self.effort not in (None, *EFFORTS):
            raise MixQError(f"--effort is {' or '.join(EFFORTS)}, not {self.effort!r}")
        if self.group_size and not any(allowed.grouped for allowed in self.allowed):
            raise MixQError(f"--group-size applies only to the 4-bit schemes, not to {choice.scheme}")
        if self.dynamic_outliers and choice.scheme not in DYNAMIC:
            raise MixQError(
                f"--dynamic-outliers applies only to {', '.join(DYNAMIC)}: {choice.scheme} keeps activations in float"
            )

    @property
    def budget(self) -> Budget | None:
        return None if self.max_kl is self.min_cosine is None else Budget(self.max_kl, self.min_cosine)

    @property
    def allowed(self) -> list[Choice]:
        """What a layer may get, the default first. Only a budget has more than one."""
        schemes = MIXED_SCHEMES if self.budget and self.scheme is None else [self._choice.scheme]
        choices = [self._choice.in_scheme(scheme) for scheme in schemes]
        if self.rotate is not None or self.dynamic_outliers:
            return choices
        # In a mix, float activations are the way out for input unlike the samples, which rotating would spread.
        pays = [choice.traits.gains_by_rotation and bool(choice.op.rows or len(choices) == 1) for choice in choices]
        return [replace(choice, rotate=rotate) for choice, rotate in zip(choices, pays, strict=True)]

    def plan_for(self, keys: list[str]) -> Plan:
        return Plan(dict.fromkeys(keys, self.allowed[0]), self.effort or EFFORTS[0], self.budget is not None)

    def refuse_beside_plan(self, **others: object) -> None:
        unset = {"outliers": "auto", "dynamic_outliers": False}
        given = [name for name, value in vars(self).items() if value != unset.get(name)]
        if given := given + [name for name, value in others.items() if value]:
            raise MixQError(f"--plan decides every layer, so {flag(given[0])} can't go with it; edit the plan instead")

    @property
    def _choice(self) -> Choice:
        scheme = DEFAULT_SCHEME if self.scheme is None else self.scheme
        return Choice(scheme, self.outliers, self.group_size, self.dynamic_outliers, self.rotate or False)


def check_data(plan: Plan, budget: Budget | None, *, has_samples: bool, has_statistics: bool) -> None:
    """Refuse data that is too little for what is asked."""
    if (budget or plan.high_effort) and (has_statistics or not has_samples):
        instead, alone = (", which --stats can't stand in for", " alone") if has_statistics else ("", "")
        raise MixQError(f"{budget or 'high effort'} runs the model on samples{instead}: pass --calib DATA{alone}")
    for choice in plan.choices.values():
        needs_data = choice.dynamic_outliers or (choice.op.rows and not isinstance(choice.outliers, tuple))
        if needs_data and not (has_samples or has_statistics):
            raise MixQError(
                f"calibrating {choice.scheme} needs samples of real input: pass --calib DATA, or --stats FILE. "
                f"--scheme {choice.traits.weight_only} needs none."
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
