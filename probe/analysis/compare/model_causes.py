"""Finds the causes of a difference that lie in the model: its weights, settings and layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from trainprobe.analysis.compare.alignment import owner_of, plain_kind
from trainprobe.analysis.compare.compared_run import BEFORE, BUFFER, IN_PASS, ROOT
from trainprobe.analysis.compare.pairs import Pair
from trainprobe.analysis.compare.result import Cause, Difference
from trainprobe.core import schema
from trainprobe.core.frameworks import FRAMEWORKS

# For each kind of layer, the settings that are sure to change its results.
_DECISIVE = {
    "norm": ("eps", "momentum"),
    "dropout": ("p",),
    "leakyrelu": ("negative_slope",),
    "gelu": ("approximate",),
}
_MOMENTUM_NOTE = (
    " MindSpore's nn.BatchNorm takes 1 minus PyTorch's momentum, and the values here are in PyTorch's sense."
)
TRAINING_MODE, KIND = "training mode", "class"


class Setting(NamedTuple):
    """A module's setting that differs between runs A and B. It is decisive if it is sure to change the results."""

    module: str
    key: str
    a: str
    b: str
    is_decisive: bool


def settings_that_differ(pair: Pair) -> list[Setting]:
    """Return the settings that differ in the modules that both runs have, in run A's order."""
    partners = {name_a: name for name, name_a in pair.names.items()}
    rows_a, rows_b = (side.modules.to_dict("index") for side in (pair.a, pair.b))
    paired = ((str(name), row, rows_b[partners[name]]) for name, row in rows_a.items() if partners.get(name) in rows_b)  # type: ignore[call-overload,index]
    return [setting for modules in paired for setting in _module_settings_that_differ(*modules)]


def _module_settings_that_differ(name: str, a: Any, b: Any) -> Iterator[Setting]:
    """Yield the differences in class, training mode and settings between one module's rows in the two runs."""
    kinds, are_built_in = (
        [plain_kind(module["kind"]) for module in (a, b)],
        all(module["kind"].partition(".")[0] in FRAMEWORKS for module in (a, b)),
    )
    if kinds[0] != kinds[1] and are_built_in:
        yield Setting(name, KIND, a["kind"].rpartition(".")[2], b["kind"].rpartition(".")[2], False)
    if pd.notna(a["training"]) and pd.notna(b["training"]) and a["training"] != b["training"]:
        yield Setting(name, TRAINING_MODE, *("on" if module["training"] else "off" for module in (a, b)), True)  # type: ignore[call-arg,arg-type]
    decisive_keys = [key for word, keys in _DECISIVE.items() if all(word in kind for kind in kinds) for key in keys]
    for key in (key for key, value in a["settings"].items() if b["settings"].get(key, value) != value):
        yield Setting(
            name, key, a["settings"][key], b["settings"][key], key in decisive_keys and (are_built_in or key == "eps")
        )


def _setting_cause(pair: Pair, setting: Setting, alike: int) -> Cause:
    """Return the cause that describes a differing setting. `alike` more modules differ in the same way."""
    message = f"The {setting.key} of {setting.module} is {setting.a} in A and {setting.b} in B"
    message += f", and so it is in {alike:,} more modules." if alike > 1 else ", and so in one more." if alike else "."
    kind = {TRAINING_MODE: "training_mode", KIND: "other_layer"}.get(setting.key, "module_setting")
    return Cause(
        kind,
        setting.module,
        message
        + _MOMENTUM_NOTE * bool(setting.key == "momentum" and (pair.a.is_of_mindspore or pair.b.is_of_mindspore)),
    )


def of_settings(pair: Pair, settings: list[Setting]) -> Iterator[Cause]:
    """Return a cause for each group of modules whose setting differs in the same way."""
    groups: dict[tuple[str, str, str], list[Setting]] = {}
    for setting in settings:
        groups.setdefault(setting[1:4], []).append(setting)
    return (_setting_cause(pair, group[0], len(group) - 1) for group in groups.values())


def of_weights(pair: Pair, rows: pd.DataFrame, first: Difference, differing: list[Difference]) -> Iterator[Cause]:
    """Yield a cause if the runs start from different weights, or if a weight is transposed or permuted.

    `rows` are the paired rows of the first step.
    """
    weights = rows[rows["phase"] == BEFORE]
    if first.scope == schema.PARAM_PRE:
        others = sum(difference.scope == schema.PARAM_PRE for difference in differing) - 1
        message = f"They start from other values of {first.name}{f' and {others:,} more' * bool(others)}"
        yield Cause("other_weights", first.name, f"{message}: see to the checkpoint, its conversion or the seed.")
        return
    is_same = (weights["min_a"] == weights["min_b"]) & (weights["max_a"] == weights["max_b"])
    known = weights[is_same & (weights["min_a"] < weights["max_a"])].dropna(subset=["checksum_a", "checksum_b"])
    tables = [side.shard_map.table.drop_duplicates("name").set_index("name") for side in (pair.a, pair.b)]
    partners = {name_a: name_b for name_b, name_a in pair.names.items()}
    for name, is_moved in zip(known["name"], known["checksum_a"] != known["checksum_b"], strict=True):
        if not is_moved or name not in tables[0].index or partners[name] not in tables[1].index:
            continue
        a, b = tables[0].loc[name], tables[1].loc[partners[name]]
        is_near = first.scope == schema.GRAD or owner_of(name) == first.name or first.scope == schema.INPUT
        if is_near and a["full_shape"] == b["full_shape"] and a["dtype"] == b["dtype"]:
            how = "transposed" if len(a["full_shape"]) == 2 and len(set(a["full_shape"])) == 1 else "permuted"
            yield Cause("transposed_weight", name, f"{name} has the same elements in another order: it is {how}.")
            return


def of_lone_parameters(pair: Pair, first: Difference) -> Iterator[Cause]:
    """Yield a cause for the first relevant parameter, such as a bias, that only one run has in a paired module."""
    for name, which in pair.one_sided.items():
        side, owner = pair.a if which == "first" else pair.b, owner_of(name)
        module_a = (
            owner
            if which == "first" and owner in pair.names.values()
            else pair.names.get(owner)
            if which == "second"
            else None
        )
        is_near = first.name == module_a or first.scope not in (schema.OUTPUT, BUFFER)
        if module_a is not None and is_near and name in side.aliases and name not in side.untrained:
            yield Cause(
                "lone_parameter", module_a, f"Only {'A' if which == 'first' else 'B'} has the parameter {name}."
            )
            return


def of_tying(pair: Pair) -> Iterator[Cause]:
    """Yield a cause for each weight that is tied to another in one run, and separate in the other."""
    for name, which in pair.one_sided.items():
        other, labels = (pair.b, "BA") if which == "first" else (pair.a, "AB")
        for owner in (owner for owner, aliases in other.aliases.items() if name in aliases):
            yield Cause("tied_weight", name, f"{name} is tied to {owner} in {labels[0]}, and not in {labels[1]}.")


def of_place(pair: Pair, rows: pd.DataFrame, first: Difference) -> Iterator[Cause]:
    """Yield a cause that says in which module's forward or backward code the first difference arises."""
    name, passes = first.name, rows[rows["phase"] == IN_PASS]
    positions = passes.index[(passes["name"] == name) & (passes["scope"] == first.scope)]
    before = passes.loc[: positions[0] - 1].tail(1) if len(positions) else passes[:0]
    since = "".join(f" after the {scope} of {module}" for module, scope in before[["name", "scope"]].to_numpy())
    inner = passes["name"].str.startswith("" if name == ROOT else f"{name}.") & (passes["name"] != name)
    inner &= passes["scope"] == schema.OUTPUT
    if first.scope == schema.OUTPUT and not inner.any():
        inputs = passes[(passes["name"] == name) & (passes["scope"] == schema.INPUT)].head(1)
        is_same = (inputs["checksum_a"] == inputs["checksum_b"]).all()
        doubt = (
            "" if is_same else " Or its input has the same elements in another order, as after a wrong transposition."
        )
        yield Cause("forward", name, f"The input of {name} agrees, and it computes another output.{doubt}")
    elif first.scope == schema.OUTPUT:
        yield Cause("forward", name, f"The difference is made by the code of {name} itself{since}.")
    elif first.scope == schema.INPUT and len(before):
        called = {*passes["name"], *pair.a.modules.index[~pair.a.modules["kind"].str.contains("(?:List|Dict)$")]}
        enclosing = _enclosing_module(name, before["name"].iloc[0], before["scope"].iloc[0], called)
        yield Cause(
            "forward", enclosing, f"The difference is made by the code of {enclosing},{since} and before {name}."
        )
    elif first.scope == schema.GRAD_INPUT:
        yield Cause("backward", name, f"The forward pass agrees, and the backward pass of {name} does not.")
    elif first.scope == schema.GRAD_OUTPUT and len(before) and before["scope"].iloc[0].startswith("grad"):
        yield Cause(
            "backward", name, f"The forward pass agrees. The backward pass goes wrong{since}, on its way to {name}."
        )


def _enclosing_module(name: str, earlier: str, scope: str, called: set[str]) -> str:
    """Return the innermost called module whose code runs between the `scope` row of `earlier` and the call `name`."""
    outer = owner_of(name)
    while outer != ROOT and not (
        outer in called and f"{earlier}{'.' * (scope == schema.INPUT)}".startswith(f"{outer}.")
    ):
        outer = owner_of(outer)
    return outer
