"""The one adapter for linear programs: GLOP, warm-started as rows and columns are added."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from synth.model.arrays import Floats
from synth.model.errors import NoScheduleError

_SLOW_TO_SOLVE = 1_000_000  # rows times columns

Terms = Iterable[tuple[int, float]]


class LinearProgram:
    """Minimises over variables that are zero or more."""

    def __init__(self, dual_simplex: bool = False) -> None:
        from ortools.linear_solver import pywraplp

        self._new_parameters, self._solver = pywraplp.MPSolverParameters, pywraplp.Solver.CreateSolver("GLOP")
        # Presolve and scaling would change the matrix between solves, and so spoil the warm start.
        self._settings = f"use_preprocessing: false use_scaling: false use_dual_simplex: {dual_simplex}"
        self._columns: list[pywraplp.Variable] = []
        self._rows: list[pywraplp.Constraint] = []

    def add_row(self, terms: Terms = (), low: float = -math.inf, high: float = math.inf) -> int:
        row = self._solver.Constraint(low, high)
        for column, value in terms:
            row.SetCoefficient(self._columns[column], value)
        self._rows.append(row)
        return len(self._rows) - 1

    def add_column(self, terms: Terms = (), cost: float = 0.0) -> int:
        column = self._solver.NumVar(0.0, math.inf, "")
        self._solver.Objective().SetCoefficient(column, cost)
        for row, value in terms:
            self._rows[row].SetCoefficient(column, value)
        self._columns.append(column)
        return len(self._columns) - 1

    def drop(self, columns: Iterable[int]) -> None:
        """Hold them at zero from now on."""
        for column in columns:
            self._columns[column].SetUb(0.0)

    def solve(self) -> tuple[Floats, Floats]:
        """The value of each column, and each row's dual: how the optimum grows with its limit."""
        afresh = self._new_parameters()
        afresh.SetIntegerParam(afresh.INCREMENTALITY, afresh.INCREMENTALITY_OFF)
        # A warm start can lose precision, above all when rates differ by many orders of magnitude.
        attempts = [
            (self._settings, self._new_parameters()),
            ("change_status_to_imprecise: false", afresh),
        ]
        for settings, parameters in attempts:
            self._solver.SetSolverSpecificParametersAsString(settings)
            if self._run(parameters) == self._solver.OPTIMAL:
                values = np.array([column.solution_value() for column in self._columns])
                return np.maximum(values, 0.0), np.array([row.dual_value() for row in self._rows])
        raise NoScheduleError("the linear program lost precision: the topology's rates differ too widely")

    def _run(self, parameters: Any) -> int:
        """A large program is solved on a thread, so that this one can hear Ctrl-C."""
        if len(self._rows) * len(self._columns) < _SLOW_TO_SOLVE:
            return self._solver.Solve(parameters)
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(self._solver.Solve, parameters).result()
            except BaseException:
                self._solver.InterruptSolve()
                raise
