"""Convert a fit's offsets and their uncertainty to estimates in each parameter's units."""

import numpy as np

from uarl.datasets.identification.fitting import Fit
from uarl.datasets.identification.initial_states import InitialStates
from uarl.datasets.identification.predictor import (
    OneStepPredictor,
)
from uarl.datasets.identification.result import INCONCLUSIVE_TOLERANCE, Estimate
from uarl.datasets.identification.uncertainty import Uncertainty
from uarl.datasets.simulation.parameters import MULTIPLIERS


def make_estimates(fit: Fit, uncertainty: Uncertainty) -> dict[str, Estimate]:
    predictor, inert, estimates = fit.predictor, _get_inert_multipliers(fit), {}
    for index, (parameter, offset) in enumerate(zip(predictor.parameters, fit.offsets)):
        if not offset and (parameter.name not in MULTIPLIERS or parameter.name in inert):
            continue
        std, extremes = uncertainty.std[index], np.array([offset, offset])
        if index in predictor.varying:
            local_offsets = fit.rows.local_offsets[:, predictor.varying.index(index)]
            extremes += [local_offsets.min(), local_offsets.max()]
            std *= len(np.unique(local_offsets)) ** 0.5
        interval = offset + 1.96 * std * np.array([-1, 1])
        if uncertainty.is_ambiguous[index]:
            interval = np.array([min(interval[0], 0), max(interval[1], 0)])
        value = parameter.decode(offset)
        tolerance = INCONCLUSIVE_TOLERANCE * (
            1 if parameter.is_logarithmic else max(1, abs(offset))
        )
        estimates[parameter.name] = Estimate(
            parameter=parameter,
            value=value,
            std=float(std * (value if parameter.is_logarithmic else parameter.scale)),
            interval=[*map(parameter.decode, interval)],
            range=[*map(parameter.decode, extremes)],
            bounds=[*map(parameter.decode, extremes + min(3 * std, 3) * np.array([-1, 1]))],
            is_changed=bool(offset),
            is_determined=bool(3 * std <= tolerance and not uncertainty.is_ambiguous[index]),
        )
    return estimates


def _get_inert_multipliers(fit: Fit) -> set[str]:
    """Those with no effect in any state of the task, such as gravity on a horizontal swimmer."""
    model, hessian = fit.predictor.space.nominal_model, fit.linearization.get_hessian()
    has_contacts = model.npair or (model.geom_contype[:, None] & model.geom_conaffinity).any()
    index = fit.predictor.names.index("gravity")
    inert = {"gravity"} if hessian[index, index] < 1e-3 else set()
    return inert | (set() if has_contacts or model.opt.viscosity else {"friction"})


def make_noise_estimate(predictor: OneStepPredictor, starts: InitialStates) -> dict[str, Estimate]:
    if not starts.noise_bounds:
        return {}
    (low, high), parameter = starts.noise_bounds, predictor.simulator.parameters["noise"]
    value, is_changed = starts.noise or low, not 0.9 * low <= parameter.nominal <= 1.1 * high
    estimate = Estimate(
        parameter=parameter,
        value=value,
        std=(high - low) / 3,
        interval=[low, high],
        range=[low, low],
        bounds=[low, high],
        is_changed=is_changed,
        is_determined=starts.noise is not None,
    )
    return {"noise": estimate}
