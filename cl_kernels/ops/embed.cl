// Neighbour embedding (Ebdelli, Guillemot and Le Meur) on the volumes of patch.cl. A patch here is
// one frame deep.

#define MAX_NEIGHBOURS 12
#define TEMPLATE_SQUARES 4
#define LAYER_PENALTY_VOXELS 32.0f  // this many voxels on the other layer double a cost
#define MAX_RESIDUAL_FRACTION 0.4f  // of the variance of a template that has no known voxel
#define SEARCH_RADIUS 3             // in voxels, round the position that the flow predicts
#define SEARCH_FRAMES 4             // in each direction, in which the whole patch is visible
#define NMF_ITERATIONS 8

typedef struct {
    int neighbour_count;
    int filled_weight;  // the weight that a voxel takes once it is filled
} EmbeddingOptions;

typedef struct {
    int4 corners[MAX_NEIGHBOURS];  // in order of cost
    float costs[MAX_NEIGHBOURS];
    int count, capacity;
} Neighbours;

// Weighted inner products of colour over the template. t is the target, and d = neighbour - t.
typedef struct {
    float dd[MAX_NEIGHBOURS][MAX_NEIGHBOURS], dt[MAX_NEIGHBOURS], tt;
    int count;
} Gram;

// The template is four squares round the centre of a patch, so that it spans a wire.
inline int4 get_template_corner(Volume v, int4 patch, int square) {
    const int2 corner = patch.xy + (int2)(square & 1, square >> 1) * PATCH_SIDE - PATCH_SIDE / 2;
    return (int4)(clamp(corner, (int2)(0), v.size.xy - PATCH_SIDE), patch.z, 0);
}

inline int get_template_index(Volume v, int4 patch, int square) {
    return get_voxel_index(v.size, get_template_corner(v, patch, square));
}

inline int count_layer_mismatches(Volume v, int4 target, int4 source) {
    global const uchar *a = v.flags + get_voxel_index(v.size, target);
    global const uchar *b = v.flags + get_voxel_index(v.size, source);
    uchar8 sums = 0;
    for (int row = 0; row < PATCH_SIDE; row++, a += v.size.x, b += v.size.x)
        sums += (vload8(0, a) ^ vload8(0, b)) & (uchar)IS_FOREGROUND;
    const uchar4 halves = sums.lo + sums.hi;
    return (halves.x + halves.y + halves.z + halves.w) / IS_FOREGROUND;
}

// Inserts into `best` the sources within `radius` steps of `centre` that cost less than its last.
inline void search_window(Volume v, int4 target, int4 centre, int radius, int step,
                          Neighbours *best) {
    for (int y = -radius; y <= radius; y++)
        for (int x = -radius; x <= radius; x++) {
            const int4 source = centre + (int4)(x * step, y * step, 0, 0);
            if (!is_source(v, source, source.z != target.z)) continue;
            const bool is_full = best->count >= best->capacity;
            const float limit = is_full ? best->costs[best->count - 1] : INFINITY;
            const float factor =
                1 + count_layer_mismatches(v, target, source) / LAYER_PENALTY_VOXELS;
            float cost = BASE_COST * factor;
            for (int square = 0; square < TEMPLATE_SQUARES && cost < limit; square++)
                cost += factor * compute_square_cost(v, get_template_corner(v, target, square),
                                                     get_template_corner(v, source, square));
            if (cost >= limit) continue;
            int k = is_full ? best->count - 1 : best->count++;
            for (; k > 0 && best->costs[k - 1] > cost; k--)
                best->costs[k] = best->costs[k - 1], best->corners[k] = best->corners[k - 1];
            best->costs[k] = cost, best->corners[k] = source;
        }
}

// Searches along the flow in both directions; if that finds nothing, in the target's own frame.
inline void find_neighbours(Volume v, int4 target, Neighbours *best) {
    for (int direction = -1; direction <= 1; direction += 2) {
        float2 corner = convert_float2(target.xy);
        for (int z = target.z + direction, visible_count = 0;
             z >= 0 && z < v.size.z && visible_count < SEARCH_FRAMES; z += direction) {
            corner = advect_corner(v, corner, z, direction);
            const int4 centre = (int4)(convert_int2_rte(corner), z, 0);
            search_window(v, target, centre, SEARCH_RADIUS, 1, best);
            visible_count += is_source(v, centre, true);
        }
    }
    if (!best->count) search_window(v, target, target, 12, 3, best);
}

inline void compute_gram(Volume v, int4 target, const Neighbours *best, Gram *gram) {
    const float16 colour_mask = (float8)(1, 1, 1, 0, 0, 0, 0, 0).s0123456701234567;
    gram->count = best->count, gram->tt = 0;
    for (int i = 0; i < best->count; i++)
        for (int j = 0; j <= i; j++) {
            float16 dd = 0, dt = 0, tt = 0;
            for (int square = 0; square < TEMPLATE_SQUARES; square++) {
                const int base = get_template_index(v, target, square);
                const int a = get_template_index(v, best->corners[i], square);
                const int b = get_template_index(v, best->corners[j], square);
                for (int pair = 0; pair < PATCH_SIDE * PATCH_SIDE / 2; pair++) {
                    const int k = pair / (PATCH_SIDE / 2) * v.size.x + pair % (PATCH_SIDE / 2) * 2;
                    const float16 t = load_voxel_pair(v, base + k);
                    const float16 weight = load_weight_pair(v, base + k);
                    const float16 d = (load_voxel_pair(v, a + k) - t) * weight;
                    dd += d * (load_voxel_pair(v, b + k) - t);
                    if (i == j) dt += d * t, tt += weight * t * t;
                }
            }
            gram->dd[i][j] = gram->dd[j][i] = sum16(dd * colour_mask);
            if (i == j) gram->dt[i] = sum16(dt * colour_mask), gram->tt = sum16(tt * colour_mask);
        }
}

// Locally linear embedding: the ridge least-squares weights that sum to 1, by Gaussian elimination.
inline void solve_lle(const Gram *gram, float *weights) {
    const int count = gram->count;
    float matrix[MAX_NEIGHBOURS][MAX_NEIGHBOURS], ridge = 1, total = 0;
    for (int i = 0; i < count; i++) ridge += 0.2f * gram->dd[i][i] / count;
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < count; j++) matrix[i][j] = gram->dd[i][j] + (i == j) * ridge;
        weights[i] = 1;
    }
    for (int i = 0; i < count; i++)
        for (int j = i + 1; j < count; j++) {
            const float factor = matrix[j][i] / matrix[i][i];
            for (int k = i; k < count; k++) matrix[j][k] -= factor * matrix[i][k];
            weights[j] -= factor * weights[i];
        }
    for (int i = count - 1; i >= 0; i--) {
        for (int j = i + 1; j < count; j++) weights[i] -= matrix[i][j] * weights[j];
        total += weights[i] /= matrix[i][i];
    }
    for (int i = 0; i < count; i++) weights[i] /= total;
}

// Non-negative matrix factorisation: multiplicative updates of the positive `weights`, in place.
inline void solve_nmf(const Gram *gram, float *weights) {
    for (int iteration = 0; iteration < NMF_ITERATIONS; iteration++)
        for (int i = 0; i < gram->count; i++) {
            float fitted = 1e-3f;
            for (int j = 0; j < gram->count; j++)
                fitted += (gram->dd[i][j] + gram->dt[i] + gram->dt[j] + gram->tt) * weights[j];
            weights[i] *= max(gram->dt[i] + gram->tt, 0.0f) / max(fitted, 1e-3f);
        }
}

// Returns the squared error of the weighted sum of the neighbours against the target.
inline float compute_residual(const Gram *gram, const float *weights) {
    float error = 0, excess = -1, dt = 0;
    for (int i = 0; i < gram->count; i++) {
        for (int j = 0; j < gram->count; j++) error += weights[i] * weights[j] * gram->dd[i][j];
        excess += weights[i], dt += weights[i] * gram->dt[i];
    }
    return error + excess * (2 * dt + excess * gram->tt);
}

// Returns the largest acceptable residual. Deep in a hole the whole template is an estimate, and a
// match that explains little of its variance would be repeated as a tile.
inline float compute_max_residual(Volume v, int4 target, int filled_weight) {
    float16 weights = 0, sums = 0, squares = 0;
    for (int square = 0; square < TEMPLATE_SQUARES; square++) {
        const int base = get_template_index(v, target, square);
        for (int pair = 0; pair < PATCH_SIDE * PATCH_SIDE / 2; pair++) {
            const int k = base + pair / (PATCH_SIDE / 2) * v.size.x + pair % (PATCH_SIDE / 2) * 2;
            if (v.weights[k] > filled_weight) return INFINITY;
            const float16 t = load_voxel_pair(v, k), weight = load_weight_pair(v, k);
            weights += weight, sums += weight * t, squares += weight * t * t;
        }
    }
    const float16 variance = squares - sums * sums / weights;
    return MAX_RESIDUAL_FRACTION * dot(variance.s012 + variance.s89a, (float3)(1));
}

// Range: `targets`, which do not overlap. Selects template matching, LLE or NMF by the lowest
// residual, and writes `neighbour_count` choices for each target in the format of splat_patches.
kernel __attribute__((vec_type_hint(float16))) void
embed_patches(global const uchar8 *voxels, global const uchar *flags, global const uchar *weights,
              VolumeLayout layout, global const int4 *targets, EmbeddingOptions options,
              global int4 *choices, global float2 *choice_weights) {
    const Volume v = {voxels, flags, weights, layout.size, layout.flow_scale};
    const int4 target = targets[get_global_id(0)];
    Neighbours best;
    best.count = 0, best.capacity = options.neighbour_count;
    find_neighbours(v, target, &best);
    Gram gram;
    compute_gram(v, target, &best, &gram);

    int count = best.count, method = 0;
    float solutions[3][MAX_NEIGHBOURS];
    solve_lle(&gram, solutions[1]);
    for (int i = 0; i < count; i++)
        solutions[0][i] = !i, solutions[2][i] = max(solutions[1][i], 0.01f);
    solve_nmf(&gram, solutions[2]);
    for (int other = 1; other < 3 && count > 1; other++)
        if (compute_residual(&gram, solutions[other]) < compute_residual(&gram, solutions[method]))
            method = other;
    if (compute_residual(&gram, solutions[method]) >
        compute_max_residual(v, target, options.filled_weight))
        count = 0;

    for (int i = 0; i < options.neighbour_count; i++) {
        const int j = get_global_id(0) * options.neighbour_count + i;
        choices[j] = i < count ? (int4)(best.corners[i].xy - target.xy, best.corners[i].z, 0) : 0;
        choice_weights[j] = i < count ? (float2)(solutions[method][i], 1.0f / count) : 0;
    }
}

// Range: the same `targets`. Writes each patch's embedded colour to its unfilled voxels. The flow
// and the layer are kept: estimating them again would let foreground leak into the background.
kernel __attribute__((vec_type_hint(float8))) void
fill_patches(global uchar8 *voxels, global uchar *weights, int4 size, global const int4 *targets,
             EmbeddingOptions options, global const int4 *choices,
             global const float2 *choice_weights) {
    const int4 target = targets[get_global_id(0)];
    choices += get_global_id(0) * options.neighbour_count;
    choice_weights += get_global_id(0) * options.neighbour_count;
    for (int k = 0; k < PATCH_SIDE * PATCH_SIDE && choice_weights[0].y > 0; k++) {
        const int4 voxel = target + (int4)(k % PATCH_SIDE, k / PATCH_SIDE, 0, 0);
        const int j = get_voxel_index(size, voxel);
        if (weights[j] >= options.filled_weight) continue;
        float8 value = 0;
        for (int i = 0; i < options.neighbour_count && choice_weights[i].y > 0; i++) {
            const int4 source = (int4)(voxel.xy + choices[i].xy, choices[i].z, 0);
            value += choice_weights[i].x * convert_float8(voxels[get_voxel_index(size, source)]);
        }
        voxels[j] = (uchar8)(convert_uchar3_sat_rte(value.s012), voxels[j].s3, voxels[j].hi);
        weights[j] = options.filled_weight;
    }
}
