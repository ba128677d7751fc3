"""Pairs the tensors and modules of two runs whose names differ, by their starting values, shapes and order."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from trainprobe.analysis.compare.compared_run import BUFFER, ROOT, ComparedRun
from trainprobe.analysis.compare.distance import figures, gaps_between, tolerance_for
from trainprobe.analysis.compare.matching import Pairing, neutral
from trainprobe.core import schema

_TORCH_LAYER_NAMES = {"dense": "linear", "sequentialcell": "sequential", "celllist": "modulelist", "swish": "silu"}
_TORCH_LAYER_NAMES |= {"hswish": "hardswish", "hsigmoid": "hardsigmoid", "conv2dtranspose": "convtranspose2d"}
Names = dict[str, str]  # maps names in run B to names in run A


def plain_kind(kind: str) -> str:
    """Return a layer's class name in a lower-case form that is the same for PyTorch and MindSpore."""
    name = re.sub("ext$", "", kind.rpartition(".")[2].lower())
    return _TORCH_LAYER_NAMES.get(name, name)


def owner_of(name: str) -> str:
    """Return the name of the module that directly contains this tensor or module."""
    return name.rpartition(".")[0] or ROOT


def _role(name: str) -> str:
    """Return the last part of a tensor's name as PyTorch spells it, such as `weight`."""
    return neutral(name).rpartition(".")[2]


class _ModuleCallStats(NamedTuple):
    """The statistics of a module's first input (`given`) and first output (`made`)."""

    given: Any
    made: Any


class _RunStructure:
    """One run's tensors and modules at the first compared step: their shapes, starting values, classes and calls."""

    def __init__(self, run: ComparedRun, rows: pd.DataFrame, precision: float) -> None:
        table = run.shard_map.table.sort_values("position", kind="stable").drop_duplicates("name")
        self.shapes: dict[str, Hashable] = {
            name: tuple(sorted(size for size in shape if size != 1))
            for name, shape in zip(table["name"], table["full_shape"], strict=True)
        }
        self.aliases = run.aliases
        self.trained = [name for name in self.shapes if name not in run.untrained or "running" not in _role(name)]
        self.buffers = list(rows.loc[rows["scope"] == BUFFER, "name"].unique())
        first = rows[rows["scope"] == schema.PARAM_PRE].drop_duplicates("name").set_index("name")
        fractions, exponents = np.frexp(first[["min", "max"]].to_numpy(float))
        extremes = np.ldexp(np.round(fractions * 2 / precision) * precision / 2, exponents).tolist()
        self.values = {name: (self.shapes.get(name), *pair) for name, pair in zip(first.index, extremes, strict=True)}
        self.kinds = {str(name): plain_kind(kind) for name, kind in run.modules["kind"].items()}
        first_rows = [
            rows[rows["scope"] == scope].drop_duplicates("name").set_index("name")
            for scope in (schema.INPUT, schema.OUTPUT)
        ]
        inputs, outputs = (dict(zip(scope_rows.index, figures(scope_rows), strict=True)) for scope_rows in first_rows)
        self.calls = {name: _ModuleCallStats(inputs[name], outputs[name]) for name in inputs if name in outputs}
        self.modules = list(dict.fromkeys([*self.calls, *self.kinds]))
        self.parents = {ROOT, *map(owner_of, self.modules)}

    def names_by_unique_values(self) -> dict[Hashable, str]:
        """Return the tensors whose shape and starting extremes are unique and not constant, keyed by those."""
        counts = Counter(self.values.values())
        return {key: name for name, key in self.values.items() if counts[key] == 1 and key[1] != key[2]}


def align(pairing: Pairing, a: ComparedRun, b: ComparedRun, first_rows: tuple[pd.DataFrame, pd.DataFrame]) -> Names:
    """Pair the tensors and modules of two runs, and return the pairs that their names do not show, from B's name to
    A's.

    Also store those pairs in `pairing`, together with the pairs whose names agree only by chance.
    """
    precision = max(a.precision, b.precision, 2.0**-23)
    side_a, side_b = (_RunStructure(run, rows, precision) for run, rows in zip((a, b), first_rows, strict=True))
    all_names = [[*side.shapes, *side.buffers, *side.modules] for side in (side_a, side_b)]
    by_name = pairing.pairs(*all_names)
    pairs = {
        name_b: name_a for name_b, name_a in by_name.items() if name_b in side_b.shapes or pairing.is_given(name_a)
    }
    if set(side_a.trained) - set(pairs.values()) and set(side_b.trained) - pairs.keys():
        pairs = _pair_tensors(side_a, side_b, pairs, pairing)
    is_renamed = any(by_name.get(name_b) != name_a for name_b, name_a in pairs.items())
    owners = _pair_owners(pairs, side_a, side_b)
    _add_siblings(pairs, owners, [*side_a.shapes, *side_a.buffers], [*side_b.shapes, *side_b.buffers])
    for name_b, name_a in owners.items():
        if (
            name_b in side_b.modules
            and name_a in side_a.modules
            and (name_b in side_b.parents) == (name_a in side_a.parents)
        ):
            _add_if_unpaired(pairs, name_b, name_a)
    _add_if_unpaired(pairs, ROOT, ROOT)
    doubted = {name_b: name_a for name_b, name_a in by_name.items() if is_renamed and name_b in side_b.modules}
    for name_b, name_a in by_name.items():
        if name_b not in doubted:
            _add_if_unpaired(pairs, name_b, name_a)
    _add_by_calls(pairs, side_a, side_b, tolerance_for(precision))
    for name_b, name_a in doubted.items():
        if side_b.kinds.get(name_b) == side_a.kinds.get(name_a) and not name_b.rpartition(".")[2].isdigit():
            _add_if_unpaired(pairs, name_b, name_a)
    pairing.settled = {
        name_b: name_a for name_b, name_a in pairs.items() if by_name.get(name_b) != name_a and name_b != ROOT
    }
    pairing.refused = {pair for pair in by_name.items() if pairs.get(pair[0]) != pair[1]}
    return pairing.settled


def _add_if_unpaired(pairs: Names, name_b: str, name_a: str) -> None:
    """Pair two names, unless either has a partner already."""
    if name_b not in pairs and name_a not in pairs.values():
        pairs[name_b] = name_a


def _pair_tensors(side_a: _RunStructure, side_b: _RunStructure, by_name: Names, pairing: Pairing) -> Names:
    """Return pairs of tensors, from B's name to A's.

    The pairs by name are kept unless shapes or starting values contradict them. The rest are paired by starting values,
    by module and by order.
    """
    a_by_value = side_a.names_by_unique_values()
    by_value = {name_b: a_by_value[key] for key, name_b in side_b.names_by_unique_values().items() if key in a_by_value}
    user_pairs = {name_b: name_a for name_b, name_a in by_name.items() if pairing.is_given(name_a)}
    # Numbered layers shift against each other. Two weights that have only changed places keep their names.
    trusted, is_shifted = dict(by_name), True
    while is_shifted:
        taken = {name_a: name_b for name_b, name_a in trusted.items()}
        conflicts = [
            (name_b, name_a) for name_b, name_a in by_value.items() if (name_b in trusted) != (name_a in taken)
        ]
        wrong = {name_b if name_b in trusted else taken[name_a] for name_b, name_a in conflicts} - user_pairs.keys()
        wrong |= {
            name_b for name_b, name_a in trusted.items() if side_b.shapes.get(name_b) != side_a.shapes.get(name_a)
        } - user_pairs.keys()
        owners = set(map(owner_of, wrong)) - {ROOT}
        wrong |= {
            name_b for name_b in trusted if owner_of(name_b) in owners and name_b not in by_value
        } - user_pairs.keys()
        trusted, is_shifted = {name_b: name_a for name_b, name_a in trusted.items() if name_b not in wrong}, bool(wrong)
    if any(trusted.get(name_b) != name_a for name_b, name_a in by_value.items()) or trusted != by_name:
        trusted = {
            key_b: key_a
            for key_b, key_a in trusted.items()
            if key_b in user_pairs or key_b in by_value or not re.search(r"\d\.\w+$", key_b)
        }
    pairs = dict(trusted)
    for name_b, name_a in by_value.items():
        _add_if_unpaired(pairs, name_b, name_a)
    _add_siblings(pairs, _pair_owners(pairs, side_a, side_b), side_a.trained, side_b.trained)
    in_order = _pair_by_order(pairs, side_a, side_b)
    if 2 * (len(pairs) + len(in_order)) > max(len(side_a.trained), len(side_b.trained)):  # else they are other models
        pairs |= in_order
    for name_b, name_a in by_name.items():
        _add_if_unpaired(pairs, name_b, name_a)
    return pairs


def _pair_by_order(paired: Names, side_a: _RunStructure, side_b: _RunStructure) -> Names:
    """Pair the unpaired trained tensors that have the same shapes in the same order. Return a map from B to A."""

    def token(side: _RunStructure, name: str, partner: str | None) -> Hashable:
        """Return the key by which a tensor is aligned: its pair's name, or else its shape and any constant value."""
        _, low, high = side.values.get(name, (None, 0.0, 1.0))
        return partner or (side.shapes[name], low if low == high else None)

    taken = set(paired.values())
    tokens_a = [token(side_a, name, name if name in taken else None) for name in side_a.trained]
    tokens_b = [token(side_b, name, paired.get(name)) for name in side_b.trained]
    pairs: Names = {}
    for start_a, start_b, size in SequenceMatcher(None, tokens_a, tokens_b, autojunk=False).get_matching_blocks():
        pairs |= dict(zip(side_b.trained[start_b : start_b + size], side_a.trained[start_a:], strict=False))
    return {name: name_a for name, name_a in pairs.items() if name not in paired}


def _pair_owners(tensor_pairs: Mapping[str, str], a: _RunStructure, b: _RunStructure) -> Names:
    """Return pairs of modules whose paired tensors all belong to each other. A tied weight has several modules."""
    pairs = {
        (owner_of(alias_b), owner_of(alias_a))
        for name_b, name_a in tensor_pairs.items()
        for alias_b in (name_b, *b.aliases.get(name_b, ()))
        for alias_a in (name_a, *a.aliases.get(name_a, ()))
        if not (b.aliases.get(name_b) or a.aliases.get(name_a))
        or b.kinds.get(owner_of(alias_b)) == a.kinds.get(owner_of(alias_a))
    }
    counts_b, counts_a = (Counter(pair[side] for pair in pairs) for side in (0, 1))
    return {name_b: name_a for name_b, name_a in sorted(pairs) if counts_b[name_b] == counts_a[name_a] == 1}


def _add_siblings(pairs: Names, owners: Names, names_a: Iterable[str], names_b: Iterable[str]) -> None:
    """Pair the unpaired tensors that have the same role, such as `bias`, in modules that are paired."""
    taken = set(pairs.values())
    free = {(owner_of(name), _role(name)): name for name in names_a if name not in taken}
    for name in (name for name in names_b if name not in pairs):
        if (name_a := free.pop((owners.get(owner_of(name), ""), _role(name)), None)) is not None:
            pairs[name] = name_a


def _add_by_calls(pairs: Names, side_a: _RunStructure, side_b: _RunStructure, tolerance: float) -> None:
    """Pair the unpaired modules by the statistics of their inputs and outputs in the first pass.

    That is how modules without weights are recognised.
    """
    taken = set(pairs.values())
    unpaired = [
        [name for name in side.calls if name not in known] for side, known in ((side_a, taken), (side_b, pairs))
    ]
    if not all(unpaired):
        return
    same_input, same_output = (
        gaps_between(
            *(
                np.array([side.calls[name][end] for name in names])
                for side, names in zip((side_a, side_b), unpaired, strict=True)
            )
        )
        < tolerance
        for end in (0, 1)
    )
    kinds = [
        np.array([side.kinds.get(name, "") for name in names])
        for side, names in zip((side_a, side_b), unpaired, strict=True)
    ]
    same_kind = kinds[0][:, None] == kinds[1]
    leaves = np.outer(
        [name not in side_a.parents for name in unpaired[0]], [name not in side_b.parents for name in unpaired[1]]
    )
    # A port may split one layer in two. So modules of other classes and with other outputs are paired only if the next
    # layer's input differs too.
    next_differs = np.array([_next_input_differs(name, pairs, side_a, side_b, tolerance) for name in unpaired[0]])[
        :, None
    ]
    unexplained = ~(same_input & same_output).any(1)[:, None] & ~(same_input & same_output).any(0)
    parameters = [
        _paired_parameters_in(side, unpaired[is_b], pairs if is_b else {name_a: name_a for name_a in taken})
        for is_b, side in enumerate((side_a, side_b))
    ]
    same_parameters = np.array([[bool(in_a) and in_a == in_b for in_b in parameters[1]] for in_a in parameters[0]])
    sizes = [
        [side.calls[name].made[0] for name in names] for side, names in zip((side_a, side_b), unpaired, strict=True)
    ]
    only_output_differs = (
        same_input
        & unexplained
        & np.equal.outer(*sizes)
        & ((leaves & same_kind) | ((leaves | same_parameters) & next_differs))
    )
    for fits in (same_input & same_output & same_kind, same_input & same_output, only_output_differs):
        for row, column in np.argwhere(fits).tolist():
            _add_if_unpaired(pairs, unpaired[1][column], unpaired[0][row])


def _paired_parameters_in(side: _RunStructure, modules: list[str], partners: Names) -> list[set[str]]:
    """Return, for each module, the paired parameters inside it, under run A's names."""
    return [
        {partners[name] for name in side.shapes if name.startswith(f"{module}.") and name in partners}
        for module in modules
    ]


def _next_input_differs(
    name: str, pairs: Names, side_a: _RunStructure, side_b: _RunStructure, tolerance: float
) -> bool:
    """Return whether the next paired module after `name`, if any, gets different inputs. With none, return True."""
    partners = defaultdict(str, {name_a: name_b for name_b, name_a in pairs.items()})
    later = list(side_a.calls)[list(side_a.calls).index(name) + 1 :]
    following = next(
        (module for module in later if partners[module] in side_b.calls and not module.startswith(f"{name}.")), None
    )
    if following is None:
        return True
    return bool(
        gaps_between(side_a.calls[following].given[None], side_b.calls[partners[following]].given[None])[0, 0]
        >= tolerance
    )
