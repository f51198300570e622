// PatchMatch and voting over a volume of frames (Le 2019, 5.3). A voxel is eight bytes of features.
// A patch is PATCH_SIDE voxels square, is addressed by its top left corner and its middle frame,
// and spans `temporal_radius` frames on each side.
//
// Target patches lie on a lattice, `stride` voxels and TEMPORAL_STRIDE frames apart. `offsets`
// holds the offset from each to its source, and `costs` the match cost: negative for a patch that
// is outside the hole, and infinite while it has no source. patch.py documents the structs.

#define PATCH_SIDE 8
#define TEMPORAL_STRIDE 2
#define BASE_COST 2000.0f  // for each frame, so that relative penalties affect a perfect match too
#define OTHER_LAYER_PENALTY 4
#define OTHER_LAYER_WEIGHT 1e-4f
enum { IS_HOLE = 1, IS_FOREGROUND = 2, IS_SOURCE_CORNER = 4, IS_SOURCE_FRAME = 8 };  // voxel flags

typedef struct {
    int4 size;         // width, height, frames, 0
    float flow_scale;  // voxels per level of the flow components
} VolumeLayout;

typedef struct {
    global const uchar8 *voxels;
    global const uchar *flags;
    global const uchar *weights;  // of each target voxel in a match cost
    int4 size;
    float flow_scale;
} Volume;

typedef struct {
    int4 size;  // columns, rows, slices, 1
    int stride, temporal_radius;
} Lattice;

typedef struct {
    float spatial, temporal, distance, other_frame;
} OffsetPenalties;

typedef struct {
    int first_slice, jump, radius, random_search_period, seed;
} SearchPass;

typedef struct {
    int4 window;
    float2 shift;  // from a position in the target frame to the same one in this frame
    int frame, group_count;
    float black_offset;
} SplatSource;

typedef struct {
    int4 window, volume_size;
    int2 origin;  // the canvas position of this frame's first voxel
    int frame, scale;
} SplatTarget;

inline int get_voxel_index(int4 size, int4 p) { return (p.z * size.y + p.y) * size.x + p.x; }

inline int4 get_global_position(void) {
    return (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
}

inline float sum16(float16 components) {
    const float8 halves = components.lo + components.hi;
    return sum4(halves.lo + halves.hi);
}

inline bool is_source(Volume v, int4 p, bool is_other_frame) {
    const int required = IS_SOURCE_CORNER | (is_other_frame ? IS_SOURCE_FRAME : 0);
    return p.x >= 0 && p.y >= 0 && p.z >= 0 && p.x < v.size.x && p.y < v.size.y && p.z < v.size.z &&
           (v.flags[get_voxel_index(v.size, p)] & required) == required;
}

// `span` is the first and last frame offset of the patch.
inline bool is_source_in_span(Volume v, int4 p, int2 span, bool is_other_frame) {
    for (int step = span.x; step <= span.y; step++)
        if (!is_source(v, p + (int4)(0, 0, step, 0), is_other_frame)) return false;
    return true;
}

// Returns the flow to the next frame, in voxels.
inline float2 get_flow(Volume v, int4 p) {
    return (convert_float2(v.voxels[get_voxel_index(v.size, p)].s67) - 128) * v.flow_scale;
}

// Returns the position in frame `z` of the patch at `corner` in frame `z - direction`.
inline float2 advect_corner(Volume v, float2 corner, int z, int direction) {
    const int2 centre = clamp(convert_int2_rte(corner) + PATCH_SIDE / 2, (int2)(0), v.size.xy - 1);
    return corner + (float)direction * get_flow(v, (int4)(centre, min(z, z - direction), 0));
}

inline float16 load_voxel_pair(Volume v, int index) {
    return convert_float16(vload16(0, (global const uchar *)(v.voxels + index)));
}

inline float16 load_weight_pair(Volume v, int index) {
    return convert_float2(vload2(0, v.weights + index)).s0000000011111111;
}

// Returns the weighted squared difference of one frame of two patches.
inline float compute_square_cost(Volume v, int4 target, int4 source) {
    int a = get_voxel_index(v.size, target), b = get_voxel_index(v.size, source);
    float16 left = 0, right = 0;
#define ADD_PAIR(sum, x)                                                         \
    {                                                                            \
        const float16 d = load_voxel_pair(v, a + x) - load_voxel_pair(v, b + x); \
        sum += d * d * load_weight_pair(v, a + x);                               \
    }
    for (int row = 0; row < PATCH_SIDE; row++, a += v.size.x, b += v.size.x) {
        ADD_PAIR(left, 0) ADD_PAIR(right, 2) ADD_PAIR(left, 4) ADD_PAIR(right, 6)
    }
    return sum16(left + right);
}

// Both patches are sheared along the target's flow, so a source matches only if its motion does.
// The sum stops once it reaches `limit`.
inline float compute_patch_cost(Volume v, int4 target, int4 offset, int2 span, float2 flow,
                                float limit) {
    if (!is_source_in_span(v, target + offset, span, offset.z)) return INFINITY;
    float cost = 0;
    for (int step = span.x; step <= span.y && cost < limit; step++) {
        int4 a = target + (int4)(convert_int2_rte(flow * (float)step), step, 0), b = a + offset;
        a.xy = clamp(a.xy, (int2)(0), v.size.xy - PATCH_SIDE);
        b.xy = clamp(b.xy, (int2)(0), v.size.xy - PATCH_SIDE);
        cost += compute_square_cost(v, a, b);
    }
    return cost;
}

// Returns the offset along the flow to the nearest frame in `direction` that is a source, or 0.
inline int4 find_visible_offset(Volume v, int4 target, int2 span, int direction) {
    float2 corner = convert_float2(target.xy);
    for (int z = target.z + direction; z >= 0 && z < v.size.z; z += direction) {
        corner = advect_corner(v, corner, z, direction);
        const int4 source = (int4)(convert_int2_rte(corner), z, 0);
        if (is_source_in_span(v, source, span, true)) return source - target;
    }
    return 0;
}

inline bool is_same_offset(int4 a, int4 b) { return a.x == b.x && a.y == b.y && a.z == b.z; }

// Returns a uniform integer from -radius to radius.
inline int draw_random_offset(uint *state, int radius) {
    *state = hash_integer(*state + 1);
    return (int)((*state >> 16) * (2 * radius + 1) >> 16) - radius;
}

// Range: some slices of the lattice. One iteration of jump flooding and random search, for the
// patches of one parity. They read only the other parity, so the order of work-items is immaterial.
kernel __attribute__((vec_type_hint(float16))) void
search_patches(global const uchar8 *voxels, global const uchar *flags, global const uchar *weights,
               VolumeLayout layout, Lattice lattice, global int4 *offsets, global float *costs,
               OffsetPenalties penalties, global const float *reuse_penalty, SearchPass pass) {
    const int4 size = layout.size, node = get_global_position() + (int4)(0, 0, pass.first_slice, 0);
    const Volume v = {voxels, flags, weights, size, layout.flow_scale};
    const int4 spacing = (int4)(lattice.stride, lattice.stride, TEMPORAL_STRIDE, 0);
    const int i = get_voxel_index(lattice.size, node);
    if (((node.x + node.y + node.z + pass.seed) & 1) || costs[i] < 0) return;
    const int4 target = node * spacing, centre = target + (int4)((int2)(PATCH_SIDE / 2), 0, 0);
    const int2 span = (int2)(max(-lattice.temporal_radius, -target.z),
                             min(lattice.temporal_radius, size.z - 1 - target.z));
    const float2 flow = get_flow(v, centre);
    const float base_cost = BASE_COST * (span.y - span.x + 1);
    const int2 drift = convert_int2_rte(flow * TEMPORAL_STRIDE / (float)(2 * lattice.stride)) * 2;

    int4 neighbours[12];  // offsets of six adjacent nodes, then six at `jump`; w is 1 if valid
    for (int k = 0; k < 12; k++) {
        const int axis = k % 6 / 2, step = (k & 1 ? 1 : -1) * (k < 6 ? 1 : pass.jump);
        const int4 direction = axis == 2 ? (int4)(drift, 1, 0) : (int4)(!axis, axis, 0, 0);
        const int4 next = node + step * direction;
        const int j = get_voxel_index(lattice.size, next);
        neighbours[k] = 0;
        if (all(next >= 0) && all(next < lattice.size) && costs[j] >= 0 && isfinite(costs[j]))
            neighbours[k] = (int4)(offsets[j].xyz, 1);
    }

    int4 best = offsets[i];
    float best_cost = INFINITY, best_score = INFINITY;
    uint state = hash_integer(pass.seed) ^ hash_integer(i);
    int radius =
        (hash_integer(state) % pass.random_search_period && isfinite(costs[i])) ? 1 : pass.radius;
    // Candidates: the current offset, the neighbours' offsets, the flow's, then random ones.
    for (int candidate = -1; radius > 0; candidate++) {
        int4 offset = best;
        if (candidate >= 0 && candidate < 12) {
            offset = (int4)(neighbours[candidate].xyz, 0);
            bool is_skipped = !neighbours[candidate].w;
            for (int k = 0; k < candidate; k++) is_skipped |= is_same_offset(offset, neighbours[k]);
            if (is_skipped) continue;
        } else if (candidate == 12) {
            offset = find_visible_offset(v, target, span, state & 1 ? 1 : -1);
        } else if (candidate > 12) {
            offset.x += draw_random_offset(&state, min(radius, size.x));
            offset.y += draw_random_offset(&state, min(radius, size.y));
            if (candidate & 1) offset.z += draw_random_offset(&state, min(radius, size.z) / 2);
            else if (radius > 2) offset.z = 0;
            radius = radius * 3 / 5;
        }
        const int4 source = target + offset;
        if ((candidate >= 0 && is_same_offset(offset, best)) || !is_source(v, source, offset.z))
            continue;
        float factor = 1 + penalties.distance * length(convert_float2(offset.xy) * (float2)(1, 2));
        factor += penalties.other_frame * (offset.z != 0);
        factor += reuse_penalty[get_voxel_index(lattice.size, source / (int4)(spacing.xyz, 1))];
        for (int k = 0; k < 6; k++)
            if (neighbours[k].w && !is_same_offset(offset, neighbours[k]))
                factor += k < 4 ? penalties.spatial : penalties.temporal;
        if ((flags[get_voxel_index(size, centre)] ^ flags[get_voxel_index(size, centre + offset)]) &
            IS_FOREGROUND)
            factor *= OTHER_LAYER_PENALTY;
        const float cost =
            compute_patch_cost(v, target, offset, span, flow, best_score / factor) + base_cost;
        if (cost * factor < best_score) best = offset, best_cost = cost, best_score = cost * factor;
    }
    offsets[i] = best, costs[i] = best_cost;
}

// The separation map: a source voxel on the other layer counts only if there is no alternative.
inline float get_layer_weight(uchar target_flags, uchar source_flags) {
    return (target_flags ^ source_flags) & IS_FOREGROUND ? OTHER_LAYER_WEIGHT : 1;
}

// Range: a box of voxels at `origin`. Each hole voxel becomes the mean of its sources, weighted by
// `vote_weights` and a tent over each patch. Each component is then blended towards `prior`, by
// `base_blend` plus `weighted_blend` times the voxel's `prior_weight`.
kernel __attribute__((vec_type_hint(float8))) void
vote_patches(global uchar8 *voxels, global const uchar *flags, int4 size, int4 origin,
             Lattice lattice, global const int4 *offsets, global const float *vote_weights,
             global const uchar8 *prior, global const uchar *prior_weight, float8 base_blend,
             float8 weighted_blend) {
    const int4 voxel = origin + get_global_position();
    const int4 spacing = (int4)(lattice.stride, lattice.stride, TEMPORAL_STRIDE, 1);
    const int i = get_voxel_index(size, voxel), radius = lattice.temporal_radius;
    if (!(flags[i] & IS_HOLE)) return;
    const int4 extent = (int4)(PATCH_SIDE, PATCH_SIDE, radius + 1, 1);
    const int4 low = max(voxel - extent + spacing, 0) / spacing;
    const int4 high = min((voxel + (int4)(0, 0, radius, 0)) / spacing, lattice.size - 1);
    float8 sum = 0;
    float total = 0;
    int4 p = 0;
    for (p.z = low.z; p.z <= high.z; p.z++)
        for (p.y = low.y; p.y <= high.y; p.y++)
            for (p.x = low.x; p.x <= high.x; p.x++) {
                const int j = get_voxel_index(lattice.size, p);
                if (vote_weights[j] == 0) continue;
                const int4 relative = voxel - p * spacing;
                const int2 inset = min(relative.xy + 1, PATCH_SIDE - relative.xy);
                const int tent = inset.x * inset.y * (radius + 1 - (int)abs(relative.z));
                const int source = i + get_voxel_index(size, offsets[j]);
                const float weight =
                    vote_weights[j] * tent * get_layer_weight(flags[i], flags[source]);
                sum += weight * convert_float8(voxels[source]), total += weight;
            }
    const float8 estimate = convert_float8(prior[i]);
    const float8 blend = base_blend + weighted_blend * (prior_weight[i] / 255.0f);
    voxels[i] = convert_uchar8_sat_rte(total > 0 ? mix(sum / total, estimate, blend) : estimate);
}

// Range: lattice cells, each PATCH_SIDE / 2 voxels square, from `first_cell`. Accumulates the
// full-size patches of one source frame on one target frame. Each of the `nodes` has `choice_count`
// choices (offset x, y, source frame) and their `weights`: x for `colours`, y for `totals`.
kernel __attribute__((vec_type_hint(float4))) void
splat_patches(global const float4 *pixels, SplatSource source, global const uchar *flags,
              SplatTarget target, int2 first_cell, int4 nodes, global const int4 *choices,
              global const float2 *weights, int choice_count, global float4 *colours,
              global float *totals) {
    const int4 window = source.window, output = target.window, size = target.volume_size;
    const int2 cell = first_cell + get_global_position().xy;
    const int cell_size = PATCH_SIDE / 2 * target.scale;
    const int2 start = target.origin + cell * cell_size;
    const int2 low = max(start, output.xy), high = min(start + cell_size, output.xy + output.zw);
    const bool is_integral = all(source.shift == floor(source.shift));
    for (int k = 0; k < 4 * choice_count; k++) {
        const int2 quadrant = (int2)(k & 1, k >> 1 & 1), node = cell - quadrant - nodes.xy;
        if (node.x < 0 || node.y < 0 || node.x >= nodes.z || node.y >= nodes.w) continue;
        const int j = (node.y * nodes.z + node.x) * choice_count + k / 4;
        const int4 choice = choices[j];
        if (choice.z != source.frame || weights[j].y == 0) continue;
        for (int2 p = low; p.y < high.y; p.y++)
            for (p.x = low.x; p.x < high.x; p.x++) {
                const float2 fraction = (convert_float2(p - start) + 0.5f) / cell_size;
                const float2 tent = fabs(fraction - convert_float2(quadrant));
                const int4 voxel = (int4)((p - target.origin) / target.scale, target.frame, 0);
                const int4 source_voxel = (int4)(voxel.xy + choice.xy, source.frame, 0);
                const float weight = tent.x * tent.x * tent.y * tent.y *
                                     get_layer_weight(flags[get_voxel_index(size, voxel)],
                                                      flags[get_voxel_index(size, source_voxel)]);
                const float2 position = convert_float2(p + choice.xy * target.scale) + source.shift;
                const int i = (p.y - output.y) * output.z + p.x - output.x;
                for (int group = 0; group < source.group_count; group++) {
                    global const float4 *plane = pixels + (size_t)group * window.z * window.w;
                    const float knee = group ? 0 : source.black_offset;
                    const float4 colour =
                        is_integral ? plane[get_pixel_index(window, convert_int2(position))]
                                    : sample_lanczos(plane, window, position, knee);
                    if (isnan(colour.x)) break;
                    colours[(size_t)group * output.z * output.w + i] +=
                        weight * weights[j].x * colour;
                    if (!group) totals[i] += weight * weights[j].y;
                }
            }
    }
}
