// Screened Poisson equations on a grid, by full multigrid. For u, a float4 at each node, minimise
//
//     sum over edges |u(a) - u(b)|^2  +  sum over nodes (u' A u - 2 u' b)
//
// where A has `diagonal` on its diagonal and `cross_term` between x and y. One work-group solves
// one problem; red-black ordering makes the solution independent of the work-group size.

typedef struct {
    int2 size;
    int node_capacity;  // the node count of all levels together, rounded up to even
    int level_count, cycle_count;
    int weight_count, value_count;  // channels of each node, from 1 to 4; the last one repeats
} Multigrid;

typedef struct {
    global float4 *diagonal, *b, *u, *inverse;
    global float2 *cross_term;  // of A (x), and of the inverse of the node's equation (y)
    int width, height;
} Level;

#define FOR_EACH_ROW(level) \
    for (int y = get_local_id(0); y < level.height; y += get_local_size(0))
#ifdef SINGLE_ITEM_WORK_GROUPS
#define SYNC
#else
#define SYNC barrier(CLK_GLOBAL_MEM_FENCE)
#endif

inline Level get_level(Level level, int depth) {
    for (int i = 0; i < depth; i++) {
        const int node_count = level.width * level.height;
        level.diagonal += node_count, level.b += node_count, level.u += node_count;
        level.inverse += node_count, level.cross_term += node_count;
        level.width = (level.width + 1) / 2, level.height = (level.height + 1) / 2;
    }
    return level;
}

inline float count_neighbours(Level level, int x, int y) {
    return (x > 0) + (y > 0) + (x < level.width - 1) + (y < level.height - 1);
}

inline float4 sum_neighbours(Level level, int x, int y) {
    global const float4 *u = level.u + y * level.width + x;
    float4 sum = 0;
    if (x > 0) sum += u[-1];
    if (x < level.width - 1) sum += u[1];
    if (y > 0) sum += u[-level.width];
    if (y < level.height - 1) sum += u[level.width];
    return sum;
}

inline float4 apply_cross_term(float cross_term, float4 u) {
    return (float4)(cross_term * u.yx, 0, 0);
}

inline void invert_equations(Level level) {
    FOR_EACH_ROW(level) for (int x = 0, i = y * level.width; x < level.width; x++, i++) {
        const float4 d = level.diagonal[i] + (count_neighbours(level, x, y) + 1e-9f);
        const float cross_term = level.cross_term[i].x;
        const float determinant = fmax(d.x * d.y - cross_term * cross_term, 1e-6f * d.x * d.y);
        const float4 inverse = 1 / (float4)(determinant, determinant, d.zw);
        level.inverse[i] = inverse * (float4)(d.yx, 1, 1);
        level.cross_term[i].y = -cross_term * inverse.x;
    }
}

inline void relax_level(Level level, int sweep_count) {
    for (int pass = 0; pass < 2 * sweep_count; pass++) {
        FOR_EACH_ROW(level) for (int x = (y + pass) & 1; x < level.width; x += 2) {
            const int i = y * level.width + x;
            const float4 sum = level.b[i] + sum_neighbours(level, x, y);
            level.u[i] = level.inverse[i] * sum + apply_cross_term(level.cross_term[i].y, sum);
        }
        SYNC;
    }
}

// Sums 2 x 2 fine nodes into each coarse node: their equations if `is_setup`, else their residuals.
inline void restrict_level(Level fine, Level coarse, bool is_setup) {
    FOR_EACH_ROW(coarse) for (int x = 0; x < coarse.width; x++) {
        float4 b = 0, diagonal = 0;
        float cross_term = 0;
        for (int row = 2 * y; row < min(2 * y + 2, fine.height); row++)
            for (int column = 2 * x; column < min(2 * x + 2, fine.width); column++) {
                const int i = row * fine.width + column;
                b += fine.b[i];
                if (is_setup) {
                    diagonal += fine.diagonal[i], cross_term += fine.cross_term[i].x;
                } else {
                    const float4 centre = fine.diagonal[i] + count_neighbours(fine, column, row);
                    b += sum_neighbours(fine, column, row) - centre * fine.u[i] -
                         apply_cross_term(fine.cross_term[i].x, fine.u[i]);
                }
            }
        const int i = y * coarse.width + x;
        coarse.b[i] = b, coarse.u[i] = 0;
        if (is_setup) coarse.diagonal[i] = diagonal, coarse.cross_term[i].x = cross_term;
    }
    SYNC;
}

// Adds the bilinearly upsampled coarse solution to the fine one.
inline void prolong_solution(Level fine, Level coarse) {
    FOR_EACH_ROW(fine) {
        const int far_row = clamp(y / 2 + 2 * (y & 1) - 1, 0, coarse.height - 1);
        global const float4 *near_nodes = coarse.u + y / 2 * coarse.width;
        global const float4 *far_nodes = coarse.u + far_row * coarse.width;
        for (int x = 0; x < fine.width; x++) {
            const int a = x / 2, b = clamp(a + 2 * (x & 1) - 1, 0, coarse.width - 1);
            fine.u[y * fine.width + x] += 0.5625f * near_nodes[a] +
                                          0.1875f * (near_nodes[b] + far_nodes[a]) +
                                          0.0625f * far_nodes[b];
        }
    }
    SYNC;
}

inline float4 load_channels(global const float *values, size_t node, int count) {
    values += node * count;
    const int last = count - 1;
    return (float4)(values[0], values[min(1, last)], values[min(2, last)], values[min(3, last)]);
}

// `workspace` holds 4.5 float4 for each node of each problem. `cross_term` may be null. If `b` is
// null, `diagonal` holds the weights of all nodes and then their values, whose product is b.
kernel void solve_poisson(global const float *diagonal, global const float *cross_term,
                          global const float4 *b, global float4 *u, global float4 *workspace,
                          Multigrid multigrid) {
    const int2 size = multigrid.size;
    const int capacity = multigrid.node_capacity, level_count = multigrid.level_count;
    const size_t first = get_group_id(0) * (size_t)(size.x * size.y);
    workspace += get_group_id(0) * (size_t)(capacity / 2 * 9);
    const Level finest = {workspace, workspace + capacity, workspace + 2 * capacity,
                       workspace + 3 * capacity, (global float2 *)(workspace + 4 * capacity),
                       size.x, size.y};
    global const float *values =
        diagonal + get_num_groups(0) * (size_t)(size.x * size.y) * multigrid.weight_count;
    FOR_EACH_ROW(finest) for (int i = y * size.x; i < (y + 1) * size.x; i++) {
        const float4 weight = load_channels(diagonal, first + i, multigrid.weight_count);
        if (b) finest.b[i] = b[first + i];
        else finest.b[i] = weight * load_channels(values, first + i, multigrid.value_count);
        finest.diagonal[i] = weight, finest.u[i] = 0;
        finest.cross_term[i].x = cross_term ? cross_term[first + i] : 0;
    }
    SYNC;
    for (int depth = 0; depth < level_count; depth++) {
        invert_equations(get_level(finest, depth));
        if (depth + 1 < level_count)
            restrict_level(get_level(finest, depth), get_level(finest, depth + 1), true);
    }
    SYNC;
    // Each level starts from the coarser solution and runs one V-cycle; the finest, `cycle_count`.
    for (int step = level_count - 1; step > -multigrid.cycle_count; step--) {
        const int start = max(step, 0);
        if (step >= 0 && step + 1 < level_count)
            prolong_solution(get_level(finest, step), get_level(finest, step + 1));
        for (int depth = start; depth + 1 < level_count; depth++) {
            relax_level(get_level(finest, depth), 1);
            restrict_level(get_level(finest, depth), get_level(finest, depth + 1), false);
        }
        for (int depth = level_count - 1; depth >= start; depth--) {
            if (depth + 1 < level_count)
                prolong_solution(get_level(finest, depth), get_level(finest, depth + 1));
            relax_level(get_level(finest, depth), 1);
        }
    }
    FOR_EACH_ROW(finest) for (int i = y * size.x; i < (y + 1) * size.x; i++)
        u[first + i] = finest.u[i];
}
