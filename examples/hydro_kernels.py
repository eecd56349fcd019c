"""The kernels of hydro.py: one step of the 2-D Euler equations for an ideal gas, on a staggered grid.

Density and specific internal energy live in cells, and velocities on nodes. Node [j, i] is the low corner of cell
[j, i]. A step lets the cells move with the gas, and then remaps them to the fixed grid, one axis at a time.

Lengths are in cells, so a fixed cell has volume 1 and its mass is its density. Each kernel writes wherever its stencil
fits in the padded tile. That spoils the halo from the outside in, and HALO is as deep as one step needs.
"""

import math

from numba import cuda

GAMMA = 1.4
COURANT = 0.4
LINEAR_VISCOSITY, QUADRATIC_VISCOSITY = 0.1, 1.0
HALO = 6
BLOCK = (32, 8)

# A tile's clock is three numbers in device memory, so that the host need not know the time step.
TIME, STEP, END = range(3)


@cuda.jit(device=True)
def fits(array, j, i, below, above):
    return below <= j < array.shape[0] - above and below <= i < array.shape[1] - above


@cuda.jit(device=True)
def expansion(u, v, j, i):
    """How fast a cell's volume grows when its corners move at (u, v)."""
    across = u[j, i + 1] + u[j + 1, i + 1] - u[j, i] - u[j + 1, i]
    up = v[j + 1, i] + v[j + 1, i + 1] - v[j, i] - v[j, i + 1]
    return 0.5 * (across + up)


@cuda.jit(device=True)
def at_node(cells, j, i):
    return 0.25 * (cells[j - 1, i - 1] + cells[j - 1, i] + cells[j, i - 1] + cells[j, i])


@cuda.jit(device=True)
def kinetic(u, v):
    return 0.5 * (u * u + v * v)


@cuda.jit(device=True)
def carried(behind, donor, ahead, part):
    """The mean value in the leading `part` of a donor cell, whose slope van Leer's limiter sets."""
    back, front = donor - behind, ahead - donor
    return donor + (1.0 - part) * back * front / (back + front) if back * front > 0.0 else donor


@cuda.jit(device=True)
def mirrored(index, cells, on_nodes):
    """The index whose value a place past a wall takes, and -1.0 if it is past one, or else 1.0."""
    if index < 0:
        return on_nodes - 1 - index, -1.0
    if index >= cells + on_nodes:
        return 2 * cells + on_nodes - 1 - index, -1.0
    return index, 1.0


@cuda.jit
def signal_speed(fastest, energy, u, v):
    """Raise fastest[0] to the speed of the fastest signal in the tile's own cells. It reads no halo."""
    i, j = cuda.grid(2)
    if fits(energy, j, i, HALO, HALO):
        speed = math.sqrt(GAMMA * (GAMMA - 1.0) * energy[j, i]) + abs(u[j, i]) + abs(v[j, i])
        if speed > fastest[0]:
            cuda.atomic.max(fastest, 0, speed)


@cuda.jit
def time_step(clock, speeds):
    """Advance the clock by what every tile's speed allows, and clear this tile's speed, which is the middle one."""
    fastest = 0.0
    for speed in speeds:
        fastest = max(fastest, speed)
    speeds[len(speeds) // 2] = 0.0
    time = min(clock[TIME] + COURANT / fastest, clock[END])
    clock[STEP] = time - clock[TIME]
    clock[TIME] = time


@cuda.jit
def reflect(density, energy, u, v, first_row, first_column, rows, columns):
    """Fill what lies past the walls with a mirror image. The tile's own cells start at (first_row, first_column)."""
    i, j = cuda.grid(2)
    if fits(density, j, i, 0, 0):
        top, left = first_row - HALO, first_column - HALO
        y, y_sign = mirrored(top + j, rows, 0)
        x, x_sign = mirrored(left + i, columns, 0)
        if y_sign < 0.0 or x_sign < 0.0:
            density[j, i] = density[y - top, x - left]
            energy[j, i] = energy[y - top, x - left]
        y, y_sign = mirrored(top + j, rows, 1)
        x, x_sign = mirrored(left + i, columns, 1)
        if y_sign < 0.0 or x_sign < 0.0:
            u[j, i] = x_sign * u[y - top, x - left]
            v[j, i] = y_sign * v[y - top, x - left]


@cuda.jit
def predict(pressure, density, energy, u, v, clock):
    """The pressure half a step ahead, with the artificial viscosity that spreads shocks over a few cells."""
    i, j = cuda.grid(2)
    if fits(density, j, i, 0, 1):
        rho, e, rate = density[j, i], energy[j, i], expansion(u, v, j, i)
        squeeze = max(-rate, 0.0)
        sound = math.sqrt(GAMMA * (GAMMA - 1.0) * e)
        viscosity = rho * squeeze * (LINEAR_VISCOSITY * sound + QUADRATIC_VISCOSITY * squeeze)
        growth = 0.5 * clock[STEP] * rate
        e -= ((GAMMA - 1.0) * e + viscosity / rho) * growth
        pressure[j, i] = (GAMMA - 1.0) * e * rho / (1.0 + growth) + viscosity


@cuda.jit
def accelerate(u, v, shift_x, shift_y, pressure, density, clock):
    """Push the nodes by the pressure around them, and note how far they move."""
    i, j = cuda.grid(2)
    if fits(density, j, i, 1, 1):
        step = clock[STEP]
        rising, falling = pressure[j, i] - pressure[j - 1, i - 1], pressure[j - 1, i] - pressure[j, i - 1]
        scale = -0.5 * step / at_node(density, j, i)
        du, dv = scale * (rising + falling), scale * (rising - falling)
        shift_x[j, i] = step * (u[j, i] + 0.5 * du)
        shift_y[j, i] = step * (v[j, i] + 0.5 * dv)
        u[j, i] += du
        v[j, i] += dv


@cuda.jit
def correct(energy, volume, shift_x, shift_y, pressure, density):
    """Take from each cell the work that it did on its nodes, so that moving the cells conserves energy."""
    i, j = cuda.grid(2)
    if fits(density, j, i, 1, 2):
        growth = expansion(shift_x, shift_y, j, i)
        energy[j, i] -= pressure[j, i] * growth / density[j, i]
        volume[j, i] = 1.0 + growth


@cuda.jit
def cell_fluxes(mass_flux, energy_flux, mass, energy, volume, shift, dj, di):
    """What crosses each cell's low face along the axis (dj, di), as that face goes back to its place."""
    i, j = cuda.grid(2)
    if 2 * dj <= j < mass.shape[0] - 1 and 2 * di <= i < mass.shape[1] - 1:
        swept = 0.5 * (shift[j, i] + shift[j + di, i + dj])
        # The donor is [y, x], and the gas flows along (dy, dx).
        y, x, dy, dx = (j - dj, i - di, dj, di) if swept > 0.0 else (j, i, -dj, -di)
        behind = mass[y - dy, x - dx] / volume[y - dy, x - dx]
        ahead = mass[y + dy, x + dx] / volume[y + dy, x + dx]
        moved = swept * carried(behind, mass[y, x] / volume[y, x], ahead, abs(swept) / volume[y, x])
        part = abs(moved) / mass[y, x]
        mass_flux[j, i] = moved
        energy_flux[j, i] = moved * carried(energy[y - dy, x - dx], energy[y, x], energy[y + dy, x + dx], part)


@cuda.jit
def remap_cells(mass, energy, volume, mass_flux, energy_flux, shift, dj, di):
    i, j = cuda.grid(2)
    if fits(mass, j, i, 1, 2):
        after = mass[j, i] + mass_flux[j, i] - mass_flux[j + dj, i + di]
        energy[j, i] = (mass[j, i] * energy[j, i] + energy_flux[j, i] - energy_flux[j + dj, i + di]) / after
        mass[j, i] = after
        volume[j, i] -= 0.5 * (shift[j + dj, i + di] + shift[j + 1, i + 1] - shift[j, i] - shift[j + di, i + dj])


@cuda.jit(device=True)
def node_flux(u, v, mass, mass_flux, j, i, dj, di):
    """The mass that goes from node [j, i] to the next one along the axis, with its momentum and kinetic energy."""
    moved = at_node(mass_flux, j + dj, i + di)
    y, x, dy, dx = (j, i, dj, di) if moved > 0.0 else (j + dj, i + di, -dj, -di)
    part = abs(moved) / at_node(mass, y, x)
    along_x = carried(u[y - dy, x - dx], u[y, x], u[y + dy, x + dx], part)
    along_y = carried(v[y - dy, x - dx], v[y, x], v[y + dy, x + dx], part)
    return moved, moved * along_x, moved * along_y, moved * kinetic(along_x, along_y)


@cuda.jit
def remap_nodes(new_u, new_v, heat, u, v, mass, mass_flux, dj, di):
    """Carry momentum with the mass that remap_cells has moved. Mixing loses kinetic energy, which becomes `heat`."""
    i, j = cuda.grid(2)
    if fits(mass, j, i, 2, 2):
        mass_in, u_in, v_in, kinetic_in = node_flux(u, v, mass, mass_flux, j - dj, i - di, dj, di)
        mass_out, u_out, v_out, kinetic_out = node_flux(u, v, mass, mass_flux, j, i, dj, di)
        after = at_node(mass, j, i)
        before = after - mass_in + mass_out
        mixed_u, mixed_v = (before * u[j, i] + u_in - u_out) / after, (before * v[j, i] + v_in - v_out) / after
        heat[j, i] = before * kinetic(u[j, i], v[j, i]) + kinetic_in - kinetic_out - after * kinetic(mixed_u, mixed_v)
        new_u[j, i], new_v[j, i] = mixed_u, mixed_v


@cuda.jit
def reheat(energy, mass, first_heat, second_heat):
    """Give the nodes' heat to their cells, so that the remap conserves energy too."""
    i, j = cuda.grid(2)
    if fits(mass, j, i, HALO, HALO):
        energy[j, i] += (at_node(first_heat, j + 1, i + 1) + at_node(second_heat, j + 1, i + 1)) / mass[j, i]
