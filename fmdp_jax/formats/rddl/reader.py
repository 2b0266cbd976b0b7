"""RDDL domains with boolean states and actions, as factored MDPs."""

import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fmdp_jax.core.checks import check_count
from fmdp_jax.core.extras import require
from fmdp_jax.core.files import PathLike
from fmdp_jax.formats.rddl import formulas
from fmdp_jax.formats.rddl.formulas import Formula, fluents_of
from fmdp_jax.formats.rddl.grounding import Grounder, ground_name
from fmdp_jax.models.factored import FactoredMDP
from fmdp_jax.models.tables import MAX_ACTIONS, MAX_VARIABLES, Table

MOST_PARENTS, MOST_COMBINATIONS = 22, 2**20


def rddl_instance(name: str, instance: int | str) -> FactoredMDP:
    """An instance from rddlrepository, such as `rddl_instance("SysAdmin_MDP_ippc2011", 1)`."""
    return read_rddl(*rddl_paths(name, instance))


def rddl_paths(name: str, instance: int | str) -> tuple[str, str]:
    repository = require("rddlrepository.core.manager", "rddl").RDDLRepoManager()
    if name not in repository.list_problems():
        known = sorted(n for n in repository.list_problems() if re.search("_MDP_ippc201[14]", n))
        raise ValueError(f"there is no RDDL domain {name!r}; try {', '.join(known)}")
    problem = repository.get_problem(name)
    if str(instance) not in (instances := problem.list_instances()):
        raise ValueError(f"{name} has no instance {instance}; it has {', '.join(instances)}")
    return problem.get_domain(), problem.get_instance(str(instance))


def read_rddl(domain: PathLike, instance: PathLike) -> FactoredMDP:
    """Action 0 is the no-op, if that is legal. The others are the legal sets of action fluents."""
    model = _parse(domain, instance)
    _check_supported(model)
    grounder = Grounder(model)
    start = dict(grounder.fluents(model.state_fluents))
    conditions = [*model.preconditions, *(model.ast.domain.constraints or ())]
    clauses = [c for x in conditions for c in formulas.split(grounder.formula(x, {}), "and")]
    reward = grounder.formula(model.reward, {})
    if any(map(formulas.is_random, [reward, *clauses])):
        raise ValueError("random rewards and random constraints are not supported")
    actions = Actions(
        dict(grounder.fluents(model.action_fluents)), model.max_allowed_actions, clauses
    )

    def tables(formula: Formula, title: str, kind: str) -> Iterator[Table]:
        """One table for each distinct form that the formula takes under the actions."""
        found: dict[Any, tuple[list[str], np.ndarray, list[str]]] = {}
        for special, labels in actions.specialise(formula):
            parts = list(formulas.split(special, "+")) if kind == "reward" else [special]
            merged: dict[tuple[str, ...], Any] = {}
            for scope, table in (formulas.tabulate(part, title, MOST_PARENTS) for part in parts):
                merged[tuple(scope)] = merged.get(tuple(scope), 0) + table
            for names, table in merged.items():
                found.setdefault((names, table.tobytes()), (list(names), table, []))[2].extend(
                    labels
                )
        for scope, table, labels in found.values():
            if kind == "transition":
                yield Table(scope, np.stack([1 - table, table], axis=-1), labels)
            elif table.any():
                yield Table(scope, table, labels)

    transitions = {}
    for name in model.state_fluents:
        for objects in grounder.groundings(model.variable_params[name]):
            ground, formula = ground_name(name, objects), grounder.cpf(f"{name}'", objects)
            transitions[ground] = list(tables(formula, f"{ground}'", "transition"))
    rewards = [
        t for term in formulas.split(reward, "+") for t in tables(term, "a reward term", "reward")
    ]
    mixed = [c for c in clauses if fluents_of(c) & set(start) and fluents_of(c) - set(start)]
    bans = [t for c in mixed for t in tables(formulas.combine("not", c), "a constraint", "ban")]
    return FactoredMDP.create(
        dict.fromkeys(start, 2),
        list(actions.labels),
        transitions,
        rewards,
        {name: int(value) for name, value in start.items()},
        model.discount,
        model.horizon,
        bans,
    )


class Actions:
    """The sets of action fluents that may be changed from their defaults at once."""

    def __init__(self, defaults: dict[str, bool], most: int, clauses: Sequence[Formula]) -> None:
        counts = range(min(most, len(defaults)) + 1)
        combinations = sum(math.comb(len(defaults), count) for count in counts)
        if combinations > MOST_COMBINATIONS:
            raise ValueError(f"the actions have {combinations:,} combinations; the limit is 2^20")
        sets = [chosen for count in counts for chosen in itertools.combinations(defaults, count)]
        self.values = {name: np.full(len(sets), default) for name, default in defaults.items()}
        for index, chosen in enumerate(sets):
            for name in chosen:
                self.values[name][index] ^= True
        legal = np.ones(len(sets), bool)
        for clause in clauses:
            if fluents_of(clause) and fluents_of(clause) <= set(defaults):
                legal &= formulas.evaluate(clause, self.values) == 1
        check_count("the number of legal actions", int(legal.sum()), 1, MAX_ACTIONS)
        self.values = {name: values[legal] for name, values in self.values.items()}
        self.labels = np.array(
            [
                " + ".join("~" * defaults[name] + name for name in chosen) or "noop"
                for chosen in sets
            ],
            object,
        )[legal]

    def specialise(self, formula: Formula) -> Iterator[tuple[Formula, list[str]]]:
        """The formula under each setting of its action fluents, with the actions that set it."""
        names = sorted(fluents_of(formula) & set(self.values))
        columns = np.array([self.values[name] for name in names], bool).reshape(
            -1, len(self.labels)
        )
        alike: dict[bytes, list[int]] = {}
        for action, setting in enumerate(columns.T):
            alike.setdefault(setting.tobytes(), []).append(action)
        for group in alike.values():
            values = dict(zip(names, map(float, columns[:, group[0]]), strict=True))
            yield formulas.substitute(formula, values), list(self.labels[group])


def _parse(domain: PathLike, instance: PathLike) -> Any:
    reader, parser, compiler = (
        require(f"pyRDDLGym.core.{name}", "rddl")
        for name in ("parser.reader", "parser.parser", "compiler.model")
    )
    grammar = parser.RDDLParser()
    grammar.build(
        debug=False, write_tables=False, errorlog=require("ply.yacc", "rddl").NullLogger()
    )
    try:
        # The lexer only warns of a character that it skips.
        with warnings.catch_warnings(action="error", category=UserWarning):
            text = reader.RDDLReader(domain, instance).rddltxt
            tree = grammar.parse(text.replace("\N{BYTE ORDER MARK}", ""))
        return compiler.RDDLLiftedModel(tree)
    except OSError:
        raise
    except Exception as error:
        cause = re.sub(r"\x1b\[\d+m", "", str(error))
        raise ValueError(f"{domain} and {instance} are not valid RDDL: {cause}") from error


def _check_supported(model: Any) -> None:
    for name in model.observ_fluents:
        raise ValueError(f"the observ-fluent {name} is not supported: the state must be observed")
    if model.terminations:
        raise ValueError("RDDL's termination block is not supported")
    for name, kind in (model.state_ranges | model.action_ranges).items():
        if kind != "bool":
            raise ValueError(
                f"the {kind} {model.variable_types[name]} {name} is not supported, only bool"
            )
    count = sum(map(np.size, model.state_fluents.values()))
    check_count("the number of state fluents", count, 1, MAX_VARIABLES)
