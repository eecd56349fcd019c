"""What hydro.py is checked against: its scheme in NumPy, the exact solution of a shock tube, and conservation.

The NumPy version has no tiles, halos or walls. It joins the box to its mirror images, which makes it periodic.
"""

import math
from typing import NamedTuple

import numpy as np

from hydro_kernels import COURANT, GAMMA, LINEAR_VISCOSITY, QUADRATIC_VISCOSITY


class Gas(NamedTuple):
    """Density and energy in the cells, and velocities on the nodes, which have one more row and column."""

    density: np.ndarray
    energy: np.ndarray
    u: np.ndarray
    v: np.ndarray


def at_rest(shape: tuple[int, int], dense: tuple[slice, ...]) -> Gas:
    """Sod's two states: density 1 and pressure 1 in the cells `dense`, and 0.125 and 0.1 elsewhere."""
    density, pressure = np.full(shape, 0.125), np.full(shape, 0.1)
    density[dense] = pressure[dense] = 1.0
    nodes = (shape[0] + 1, shape[1] + 1)
    return Gas(density, pressure / ((GAMMA - 1) * density), np.zeros(nodes), np.zeros(nodes))


def ahead(values: np.ndarray, axis: int, by: int = 1) -> np.ndarray:
    return np.roll(values, -by, axis)


def rise(values: np.ndarray, axis: int) -> np.ndarray:
    return ahead(values, axis) - values


def mean(values: np.ndarray, axis: int, by: int) -> np.ndarray:
    """The mean with the next value (by=1, from nodes to cells), or with the one before (by=-1, the other way)."""
    return 0.5 * (values + ahead(values, axis, by))


def at_nodes(cells: np.ndarray) -> np.ndarray:
    return mean(mean(cells, 0, -1), 1, -1)


def carried(values: np.ndarray, flux: np.ndarray, capacity: np.ndarray, axis: int) -> np.ndarray:
    """The value that `flux` carries over the low face of each cell, from the cell upwind of it."""
    front = rise(values, axis)
    back = ahead(front, axis, -1)
    slope = np.divide(back * front, back + front, out=np.zeros_like(values), where=back * front > 0)
    from_below = ahead(values, axis, -1) + (1 - flux / ahead(capacity, axis, -1)) * ahead(slope, axis, -1)
    return np.where(flux > 0, from_below, values - (1 + flux / capacity) * slope)


def advance(gas: Gas, step: float, axes: tuple[int, int]) -> Gas:
    """One step of a periodic gas, remapped along `axes` in that order."""
    mass, energy, velocity = gas.density, gas.energy, [gas.v, gas.u]

    rate = sum(rise(mean(velocity[axis], 1 - axis, 1), axis) for axis in (0, 1))
    squeeze, sound = np.maximum(-rate, 0), np.sqrt(GAMMA * (GAMMA - 1) * energy)
    viscosity = mass * squeeze * (LINEAR_VISCOSITY * sound + QUADRATIC_VISCOSITY * squeeze)
    half_energy = energy - ((GAMMA - 1) * mass * energy + viscosity) * (step / 2 * rate) / mass
    pressure = (GAMMA - 1) * half_energy * mass / (1 + step / 2 * rate) + viscosity

    swept = []
    for axis in (0, 1):
        gradient = mean(pressure - ahead(pressure, axis, -1), 1 - axis, -1)
        pushed = velocity[axis] - step * gradient / at_nodes(mass)
        swept.append(step * mean((velocity[axis] + pushed) / 2, 1 - axis, 1))
        velocity[axis] = pushed
    volume = 1 + rise(swept[0], 0) + rise(swept[1], 1)
    energy = energy - pressure * (volume - 1) / mass

    heat = 0.0
    for axis in axes:
        flux = swept[axis] * carried(mass / volume, swept[axis], volume, axis)
        after = mass - rise(flux, axis)
        energy = (mass * energy - rise(flux * carried(energy, flux, mass, axis), axis)) / after
        node_flux, node_before, node_after = at_nodes(flux), at_nodes(mass), at_nodes(after)
        for index, old in enumerate(velocity):
            moving = carried(old, node_flux, node_after, axis)
            velocity[index] = new = (node_before * old - rise(node_flux * moving, axis)) / node_after
            heat += (node_before * old**2 - rise(node_flux * moving**2, axis) - node_after * new**2) / 2
        mass, volume = after, volume - rise(swept[axis], axis)
    return Gas(mass, energy + mean(mean(heat, 0, 1), 1, 1) / mass, velocity[1], velocity[0])


def with_images(gas: Gas) -> Gas:
    """The gas and its three mirror images."""
    for axis in (0, 1):
        cells = [np.concatenate([field, np.flip(field, axis)], axis) for field in (gas.density, gas.energy)]
        nodes = [
            np.concatenate([field, sign * np.delete(np.flip(field, axis), [0, -1], axis)], axis)
            for field, sign in ((gas.u, 1 - 2 * axis), (gas.v, 2 * axis - 1))
        ]
        gas = Gas(*cells, *nodes)
    return gas


def solve(start: Gas, end: float, steps: int) -> Gas:
    """Take `steps` steps. Those after the time `end` have no length."""
    rows, columns = start.density.shape
    gas, time = with_images(start), 0.0
    for done in range(steps):
        speed = np.sqrt(GAMMA * (GAMMA - 1) * gas.energy) + abs(gas.u) + abs(gas.v)
        before, time = time, min(time + COURANT / speed[:rows, :columns].max(), end)
        gas = advance(gas, time - before, (0, 1) if done % 2 else (1, 0))
    return Gas(*(field[: like.shape[0], : like.shape[1]] for field, like in zip(gas, start, strict=True)))


def totals(gas: Gas) -> dict[str, float]:
    """The mass, the energy and the momentum along y. A cell gives a quarter of its mass to each of its nodes."""
    node_mass = at_nodes(np.pad(gas.density, (0, 1)))
    return {
        "mass": gas.density.sum(),
        "energy": (gas.density * gas.energy).sum() + (node_mass * (gas.u**2 + gas.v**2)).sum() / 2,
        "momentum": (node_mass * gas.v).sum(),
    }


def exact_sod(speed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The density, velocity and pressure of Sod's tube where (distance from the membrane) / time is `speed`.

    A rarefaction runs into the dense gas and a shock into the thin gas. Between them, pressure and velocity are
    uniform, and density jumps at the contact.
    """
    thin_density, thin_pressure = 0.125, 0.1
    sound, ratio = math.sqrt(GAMMA), (GAMMA - 1) / (GAMMA + 1)

    def behind_fan(pressure: float) -> float:
        return 2 * sound / (GAMMA - 1) * (1 - pressure ** ((GAMMA - 1) / (2 * GAMMA)))

    def behind_shock(pressure: float) -> float:
        return (pressure - thin_pressure) * math.sqrt((1 - ratio) / thin_density / (pressure + ratio * thin_pressure))

    low, high = thin_pressure, 1.0
    while high - low > 1e-14:
        middle = (low + high) / 2
        low, high = (middle, high) if behind_fan(middle) > behind_shock(middle) else (low, middle)
    pressure, contact = low, behind_fan(low)
    shocked = thin_density * (pressure + ratio * thin_pressure) / (ratio * pressure + thin_pressure)
    shock = contact * shocked / (shocked - thin_density)

    fan_velocity = np.clip((1 - ratio) * (sound + speed), 0, contact)
    fan_density = (1 - (GAMMA - 1) / 2 * fan_velocity / sound) ** (2 / (GAMMA - 1))
    return (
        np.select([speed < contact, speed < shock], [fan_density, shocked], thin_density),
        np.where(speed < shock, fan_velocity, 0.0),
        np.where(speed < shock, fan_density**GAMMA, thin_pressure),
    )


def sod_errors(gas: Gas, time: float) -> dict[str, float]:
    """The mean distance from the exact solution, for a tube along y whose membrane was at row `rows // 2`."""
    rows = len(gas.density)
    nodes = (np.arange(rows + 1) - rows // 2)[:, np.newaxis]
    density, _, pressure = exact_sod((nodes[:-1] + 0.5) / time)
    return {
        "density": abs(gas.density - density).mean(),
        "velocity": abs(gas.v - exact_sod(nodes / time)[1]).mean(),
        "pressure": abs((GAMMA - 1) * gas.density * gas.energy - pressure).mean(),
    }
