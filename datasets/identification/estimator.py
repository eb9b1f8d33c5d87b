"""Robust Gauss-Newton estimation of the fewest parameter changes that explain logged rows."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from uarl.datasets.identification.predictor import Predictor, Rows
from uarl.datasets.identification.residual_model import (
    FINITE_DIFFERENCE_STEP,
    compute_costs,
    compute_weights,
    fit_pooled_whitening,
    whiten,
)
from uarl.datasets.identification.selection import SubsetProblem
from uarl.datasets.simulation.parameters import GLOBAL_NAMES, get_actuator_name, get_joint_name

CHANGE_PENALTY = 25.0  # the decrease in chi-squared that justifies one more changed parameter
# These decide between explanations that fit equally well.
PENALTY_FACTORS = dict.fromkeys(GLOBAL_NAMES, 0.8) | {"body_mass": 0.9, "body_ipos": 1.2}
PRIOR_STD = 2.0  # of an offset; it keeps parameters that the log hardly depends on bounded
MAX_STEP = 0.7  # of an offset in one iteration
MAX_OFFSET = 7.0
FORCE_TRIALS = np.array([0.4, 0.6, 0.8, 0.93])  # fractions of an actuator's largest usual force
MAX_REFINE_PREDICTIONS = 30_000  # rows times parameters times iterations


@dataclass(frozen=True)
class Linearization:
    """Whitened and weighted, so that least squares on it is one reweighted Gauss-Newton step."""

    offsets: np.ndarray
    residuals: np.ndarray  # (rows, columns)
    jacobian: np.ndarray  # (rows, columns, parameters); zero for a parameter that was not free
    whitening: np.ndarray  # (rows, columns, columns), weights included
    limit_trials: dict[int, float]  # the offset of each parameter whose column is a secant

    def get_hessian(self) -> np.ndarray:
        matrix = self.jacobian.reshape(-1, len(self.offsets))
        return matrix.T @ matrix

    def get_covariance(self, free: np.ndarray) -> np.ndarray:
        prior = np.eye(len(free)) / PRIOR_STD**2
        return np.linalg.inv(self.get_hessian()[np.ix_(free, free)] + prior)

    def get_row_scores(self) -> np.ndarray:
        return np.einsum("nd,ndp->np", self.residuals, self.jacobian)


@dataclass(frozen=True)
class Estimator:
    predictor: Predictor
    rows: Rows
    floor: np.ndarray  # the residual of each column that counts as zero
    row_whitening: np.ndarray | None = None  # from the sensor noise; None fits a pooled covariance

    def compute_residuals(self, offsets: np.ndarray) -> np.ndarray:
        return self.rows.next_states - self.predictor.predict(self.rows, offsets)

    def get_whitening(self, residuals: np.ndarray) -> np.ndarray:
        if self.row_whitening is not None:
            return self.row_whitening
        return fit_pooled_whitening(residuals, self.floor)

    def compute_error(self, offsets: np.ndarray) -> float:
        """A mean log residual, which no single column or outlier dominates."""
        magnitudes = np.quantile(np.abs(self.compute_residuals(offsets)), [0.5, 0.75, 0.95], axis=0)
        return float(np.log(magnitudes + self.floor).mean())

    def search_multipliers(self, searched: Collection[str] = GLOBAL_NAMES) -> np.ndarray:
        """Starting values for the global parameters, from a coarse grid."""
        predictor, names = self.predictor, self.predictor.names
        substep = 1 / predictor.substep_count
        delays = np.arange(0, predictor.max_delay / predictor.period + 1e-9, max(substep, 0.125))
        grids = {
            "mass": np.log([1, 0.15, 0.4, 0.7, 1.6, 3, 6, 12]),
            "action_delay": delays,
            "gravity": np.log([1, 0.1, 0.5, 2, 5]),
            "friction": np.log([1, 0.1, 0.4, 2.5, 8]),
            "contact_margin": np.array([0, -0.5]),
        }
        offsets = np.zeros(len(names))
        for name in [
            name for name in (*grids, "mass", "action_delay") if name in names and name in searched
        ]:
            candidates = np.repeat(offsets[None], len(grids[name]), axis=0)
            candidates[:, names.index(name)] = grids[name]
            errors = np.array([self.compute_error(candidate) for candidate in candidates])
            offsets = candidates[np.argmin(errors + 0.02 * (grids[name] != 0))]
        return self.refine(offsets, np.flatnonzero(offsets), 4)

    def compute_jacobian(
        self, offsets: np.ndarray, free: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        jacobian = np.zeros((*residuals.shape, len(offsets)))
        for index in free:
            # MuJoCo treats two frames within a micrometre of each other as the same frame.
            is_position = self.predictor.parameters[index].field.endswith("pos")
            step = 1e-4 if is_position else FINITE_DIFFERENCE_STEP
            shifted = offsets + step * (np.arange(len(offsets)) == index)
            column = (residuals - self.compute_residuals(shifted)) / step
            is_smooth = np.abs(column).max(1, keepdims=True) < 1e4  # else a contact switched
            jacobian[..., index] = column * is_smooth
        return jacobian

    def refine(self, offsets: np.ndarray, free: np.ndarray, max_iterations: int) -> np.ndarray:
        """Optimize the `free` entries of `offsets`."""
        residuals, lower = self.compute_residuals(offsets), self._get_lower_bounds()[free]
        affordable = max(MAX_REFINE_PREDICTIONS // (len(self.rows) * (len(free) + 1)), 2)
        for _ in range(min(max_iterations, affordable) * (len(free) > 0)):
            whitening = self.get_whitening(residuals)
            whitened = whiten(whitening, residuals)
            jacobian = whitening @ self.compute_jacobian(offsets, free, residuals)[..., free]
            matrix, step = jacobian.reshape(-1, len(free)), np.zeros(len(free))
            for _ in range(5):  # iteratively reweighted least squares on the linear model
                weights = np.repeat(compute_weights(whitened - jacobian @ step), whitened.shape[1])
                hessian = (matrix.T * weights) @ matrix + np.eye(len(free)) / PRIOR_STD**2
                gradient = (matrix.T * weights) @ whitened.ravel() - offsets[free] / PRIOR_STD**2
                step = np.linalg.solve(hessian, gradient)
            cost = compute_costs(whitened).sum()
            for fraction in (1, 0.4, 0.1):
                candidate = offsets.copy()
                candidate[free] += fraction * step.clip(-MAX_STEP, MAX_STEP)
                candidate[free] = candidate[free].clip(lower, MAX_OFFSET)
                new_residuals = self.compute_residuals(candidate)
                gain = cost - compute_costs(whiten(whitening, new_residuals)).sum()
                if gain > 0:
                    offsets, residuals = candidate, new_residuals
                    break
            if gain < 4 + 0.002 * cost * (self.row_whitening is None):
                break
        return offsets

    def linearize(self, offsets: np.ndarray, free: np.ndarray) -> Linearization:
        residuals = self.compute_residuals(offsets)
        whitening = self.get_whitening(residuals)
        weights = np.sqrt(compute_weights(whiten(whitening, residuals)))
        whitening = weights[:, None, None] * whitening
        whitened = whiten(whitening, residuals)
        jacobian = whitening @ self.compute_jacobian(offsets, free, residuals)
        basis = np.linalg.qr(jacobian[..., offsets != 0].reshape(whitened.size, -1))[0]

        def compute_gain(column: np.ndarray) -> float:
            """The decrease in chi-squared from adding `column` to the changed parameters."""
            column = column.ravel() - basis @ (column.ravel() @ basis)
            return float((column @ whitened.ravel()) ** 2 / (column @ column + 1))

        # A limit that is not reached has no derivative, so secants to trial limits compete with it.
        limit_trials = {}
        for index, offset, is_affected in self._list_limit_trials(offsets, free):
            trial = offsets + offset * (np.arange(len(offsets)) == index)
            affected, column = self.rows[is_affected], np.zeros_like(residuals)
            column[is_affected] = residuals[is_affected] - affected.next_states
            column[is_affected] += self.predictor.predict(affected, trial)
            column = whiten(whitening, column / offset)
            is_towards_trial = np.sum(column * whitened) * offset > 0
            if is_towards_trial and compute_gain(column) > compute_gain(jacobian[..., index]):
                jacobian[..., index] = column
                limit_trials[index] = offset
        return Linearization(offsets, whitened, jacobian, whitening, limit_trials)

    def reweigh(self, linearization: Linearization, offsets: np.ndarray) -> Linearization:
        """The derivatives of `linearization`, with the residuals and weights at `offsets`."""
        current = self.linearize(offsets, np.arange(0))
        jacobian = (
            current.whitening @ np.linalg.inv(linearization.whitening) @ linearization.jacobian
        )
        return replace(current, jacobian=jacobian)

    def make_subset_problem(self, linearization: Linearization) -> SubsetProblem:
        hessian, offsets = linearization.get_hessian(), linearization.offsets
        gradient = linearization.get_row_scores().sum(0) + hessian @ offsets
        fields = [parameter.field for parameter in self.predictor.parameters]
        penalties = CHANGE_PENALTY * np.array([PENALTY_FACTORS.get(field, 1.0) for field in fields])
        penalties[hessian.diagonal() == 0] = np.inf
        penalties[self.predictor.varying] = 0
        hessian = hessian + np.eye(len(offsets)) / PRIOR_STD**2
        return SubsetProblem(hessian, gradient, penalties, self._get_lower_bounds() == 0)

    def update_changes(self, linearization: Linearization) -> np.ndarray:
        """Select which parameters are changed, and optimize them."""
        offsets, problem = linearization.offsets, self.make_subset_problem(linearization)
        solution = problem.select_subset(self.predictor.varying, np.flatnonzero(offsets))
        # Far from the solution the linear model is inaccurate, so removal waits for refinement.
        free = np.flatnonzero((solution != 0) | (offsets != 0))
        start = offsets.copy()
        for index, offset in linearization.limit_trials.items():
            start[index] = offset if solution[index] and not offsets[index] else offsets[index]
        jump = np.where(
            start != offsets, start, offsets + (solution - offsets).clip(-MAX_STEP, MAX_STEP)
        )
        jump = np.maximum(jump * (solution != 0), self._get_lower_bounds())
        whitening = self.get_whitening(self.compute_residuals(offsets))
        if self._compute_cost(jump, whitening) < self._compute_cost(offsets, whitening):
            start, free = jump, np.flatnonzero(solution)
        return self.prune_changes(self.refine(start, free, 8))

    def prune_changes(self, offsets: np.ndarray) -> np.ndarray:
        whitening = self.get_whitening(self.compute_residuals(offsets))
        for index in np.flatnonzero(offsets):
            parameter = self.predictor.parameters[index]
            if parameter.is_limit or parameter.name == "action_delay":  # both are far from linear
                candidates = offsets, offsets * (np.arange(len(offsets)) != index)
                offsets = min(candidates, key=lambda each: self._compute_cost(each, whitening))
        changed = np.flatnonzero(offsets)
        solution = self.make_subset_problem(self.linearize(offsets, changed)).select_subset(changed)
        if np.count_nonzero(solution) == len(changed):
            return offsets
        start = np.where(solution != 0, offsets + (solution - offsets).clip(-MAX_STEP, MAX_STEP), 0)
        return self.refine(start, np.flatnonzero(solution), 4)

    def _compute_cost(self, offsets: np.ndarray, whitening: np.ndarray) -> float:
        cost = compute_costs(whiten(whitening, self.compute_residuals(offsets))).sum()
        return float(cost + CHANGE_PENALTY * np.count_nonzero(offsets))

    def _get_lower_bounds(self) -> np.ndarray:
        """A geom's friction has no effect below that of the ground, which a contact then takes."""
        model = self.predictor.space.nominal_model
        ground_friction = model.geom_friction[model.geom_bodyid == 0, 0].max(initial=0)
        bounds = []
        for parameter in self.predictor.parameters:
            is_masked = parameter.field == "geom_friction" and parameter.nominal <= ground_friction
            bounds.append(0 if is_masked else max(parameter.encode(parameter.lower), -MAX_OFFSET))
        return np.array(bounds, float)

    def _list_limit_trials(
        self, offsets: np.ndarray, free: np.ndarray
    ) -> list[tuple[int, float, np.ndarray]]:
        """Values for unchanged force and joint limits: (parameter, offset, affected rows)."""
        predictor, rows, model = self.predictor, self.rows, self.predictor.model
        signals = {}  # a name's (sign, values): the limit acts where sign * value > sign * limit
        for actuator, forces in enumerate(np.abs(rows.forces.T)):
            signals[f"actuator_forcerange/{get_actuator_name(model, actuator)}"] = 1, forces
        for joint, (side, sign) in itertools.product(
            range(model.njnt), {"lower": -1, "upper": 1}.items()
        ):
            for column in np.flatnonzero(predictor.state_map.indices == model.jnt_qposadr[joint]):
                extremes = np.maximum(
                    sign * rows.states[:, column], sign * rows.next_states[:, column]
                )
                signals[f"jnt_range/{get_joint_name(model, joint)}/{side}"] = sign, extremes
        trials = []
        for index in free[offsets[free] == 0]:
            parameter = predictor.parameters[index]
            if parameter.name in signals:
                sign, values = signals[parameter.name]
                is_force = parameter.field == "actuator_forcerange"
                limits = np.quantile(values, [0.9, 0.97, 0.995, 1])
                for limit in np.r_[limits[1] * FORCE_TRIALS, limits[:3]] if is_force else limits:
                    offset = parameter.encode(sign * limit)
                    is_affected = values > min(limit, sign * parameter.nominal)
                    if is_affected.any() and 1e-3 < abs(offset) < MAX_OFFSET:
                        trials.append((int(index), offset, is_affected))
        return trials
