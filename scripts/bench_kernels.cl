// The kernels of `gpupool bench kernels` in OpenCL C: the same algorithms, for the same work-groups.
// Each takes the problem's size last. Unlike Numba's, they use 32-bit indices and promise that arrays do not overlap.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable

kernel void sweep(global double *restrict next, global const double *restrict old, int n) {
    int x = get_global_id(0), y = get_global_id(1), at = y * n + x;
    if (0 < y && y < n - 1 && 0 < x && x < n - 1)
        next[at] = 0.25 * (old[at - 1] + old[at + 1] + old[at - n] + old[at + n]);
}

kernel void norm(global ulong *total, global const double *restrict next, global const double *restrict old, int n) {
    local double partial[256];
    int x = get_global_id(0), y = get_global_id(1), thread = get_local_id(1) * 32 + get_local_id(0);
    double change = 0;
    if (0 < y && y < n - 1 && 0 < x && x < n - 1)
        change = next[y * n + x] - old[y * n + x];
    partial[thread] = change * change;
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int step = 128; step > 0; step /= 2) {
        if (thread < step)
            partial[thread] += partial[thread + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (thread == 0) {
        ulong expected, seen = *total;
        do {
            expected = seen;
            seen = atom_cmpxchg(total, expected, as_ulong(as_double(expected) + partial[0]));
        } while (seen != expected);
    }
}

kernel void matmul(global float *restrict c, global const float *restrict a, global const float *restrict b, int n) {
    local float tile_a[16][16], tile_b[16][16];
    int x = get_global_id(0), y = get_global_id(1), tx = get_local_id(0), ty = get_local_id(1);
    float total = 0;
    for (int start = 0; start < n; start += 16) {
        tile_a[ty][tx] = y < n && start + tx < n ? a[y * n + start + tx] : 0;
        tile_b[ty][tx] = start + ty < n && x < n ? b[(start + ty) * n + x] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
        for (int k = 0; k < 16; k++)
            total += tile_a[ty][k] * tile_b[k][tx];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (y < n && x < n)
        c[y * n + x] = total;
}

kernel void histogram(global uint *restrict counts, global const uchar *restrict data, int n) {
    local uint own[256];
    int thread = get_local_id(0);
    own[thread] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int index = get_global_id(0); index < n; index += get_global_size(0))
        atomic_inc(&own[data[index]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    atomic_add(&counts[thread], own[thread]);
}

kernel void nbody(global float *restrict velocities, global const float *restrict bodies, int n) {
    local float tile[128][4];
    int own = get_global_id(0), thread = get_local_id(0);
    float x = 0, y = 0, z = 0, ax = 0, ay = 0, az = 0;
    if (own < n)
        x = bodies[4 * own], y = bodies[4 * own + 1], z = bodies[4 * own + 2];
    for (int start = 0; start < n; start += 128) {
#pragma unroll
        for (int part = 0; part < 4; part++)
            tile[thread][part] = start + thread < n ? bodies[4 * (start + thread) + part] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int other = 0; other < 128; other++) {
            float dx = tile[other][0] - x, dy = tile[other][1] - y, dz = tile[other][2] - z;
            float inverse = 1 / sqrt(dx * dx + dy * dy + dz * dz + 0.01f);
            float pull = tile[other][3] * inverse * inverse * inverse;
            ax += dx * pull, ay += dy * pull, az += dz * pull;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (own < n)
        velocities[3 * own] += 0.01f * ax, velocities[3 * own + 1] += 0.01f * ay, velocities[3 * own + 2] += 0.01f * az;
}
