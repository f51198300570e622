// Photo-consistency over a stack of tone-mapped views of one scene. View 0 is the target frame; the
// others follow in order of their distance from it. A pixel's w is its distance from the view's
// mask, and 0 inside that. Points are in pixels of the target's window. stack.py has the layouts.

#define MAX_VIEWS 32
#define MAX_COMPARISONS 10       // of a reference with other views, under each motion
#define TIME_SCALE 4.0f          // the distance in frames at which a view's weight is halved
#define SIDE_PRIOR 0.1f          // the weight that draws one temporal side towards both
#define GRADIENT_TOLERANCE 1.0f  // of the squared difference from adjacent samples
#define ESTIMATE_TOLERANCE 2.0f  // relative to that of a view
#define SELF_VOTE 0.3f           // of a view for its own colour, which confirms nothing
#define BLENDED_VIEWS 2.0f       // on each side of the target

typedef struct {
    float4 x, y, w;  // the rows of a 3 x 3 matrix
} Projection;

typedef struct {
    Projection camera;  // from the target's window to the view's image
    float4 offset;      // added to the view's colours
    float time;         // frames after the target
} View;

typedef struct {
    int2 size, grid_size;
    int view_count;
    float tolerance;
} StackLayout;

#define STACK_PARAMETERS                                                             \
    global const uchar4 *images, global const View *views, global const float2 *residuals, \
        StackLayout layout
#define STACK images, views, residuals, layout

inline float2 project_point(Projection matrix, float2 point) {
    const float4 p = (float4)(point, 1, 0);
    return (float2)(dot(matrix.x, p), dot(matrix.y, p)) / dot(matrix.w, p);
}

// Returns the bilinear colour of a view at a stabilised point. Its w is 0 if any tap is masked.
inline float4 sample_view(STACK_PARAMETERS, int index, float2 point) {
    const float2 p = project_point(views[index].camera, point);
    if (!(p.x >= 0 && p.y >= 0 && p.x < layout.size.x - 1 && p.y < layout.size.y - 1)) return 0;
    const int2 base = convert_int2(p);
    const float2 f = p - convert_float2(base);
    const size_t row = (size_t)index * layout.size.y + base.y;
    global const uchar *top = (global const uchar *)(images + row * layout.size.x + base.x);
    const float8 upper = convert_float8(vload8(0, top));
    const float8 lower = convert_float8(vload8(0, top + 4 * layout.size.x));
    const float8 rows = upper + f.y * (lower - upper);
    float4 colour = rows.lo + f.x * (rows.hi - rows.lo) + views[index].offset;
    colour.w = min(min(upper.s3, upper.s7), min(lower.s3, lower.s7)) * (1.0f / 255);
    return colour;
}

// Returns the weight of a view that is `distance` frames away.
inline float compute_time_weight(float distance) { return 1 / (TIME_SCALE + fabs(distance)); }

// Returns the background's displacement from the target to a view, apart from the camera's.
inline float2 sample_residual(STACK_PARAMETERS, int index, float2 point) {
    const float2 last = convert_float2(layout.grid_size - 1);
    const float2 node = clamp(0.25f * point - 0.375f, (float2)(0), last);
    return interpolate_position(residuals + index * layout.grid_size.x * layout.grid_size.y,
                                layout.grid_size, node);
}

// Returns 0 for equal colours, 0.5 at a root mean square difference of `tolerance`, and up to 1.
inline float compute_mismatch(float4 first, float4 second, float tolerance) {
    const float4 d = first - second;
    const float squared = d.x * d.x + d.y * d.y + d.z * d.z;
    return squared / (squared + 3 * tolerance * tolerance);
}

// Returns the tolerance at a point of a view, which allows for a misalignment of part of a pixel.
inline float compute_tolerance(STACK_PARAMETERS, int index, float2 point) {
    const float4 centre = sample_view(STACK, index, point);
    float squared = 0;
    for (int k = 0; k < 4; k++) {
        const float2 offset = (float2)(k & 1 ? 0.7f : -0.7f, k & 2 ? 0.7f : -0.7f);
        const float4 tap = sample_view(STACK, index, point + offset);
        const float3 d = (tap - centre).xyz;
        squared += tap.w > 0 ? dot(d, d) / 12 : 0;
    }
    return sqrt(layout.tolerance * layout.tolerance + GRADIENT_TOLERANCE * squared);
}

// Range: `warps`. Writes the sums (mismatch, 1) over the `points` that a view shows.
kernel __attribute__((vec_type_hint(float4))) void
score_warps(STACK_PARAMETERS, int index, global const float2 *points, global const float4 *colours,
            int point_count, global const float *warps, global float2 *scores) {
    global const float *a = warps + 6 * get_global_id(0);
    float2 sums = 0;
    for (int i = 0; i < point_count; i++) {
        const float2 p = points[i].x * (float2)(a[0], a[3]) + points[i].y * (float2)(a[1], a[4]) +
                         (float2)(a[2], a[5]);
        const float4 colour = sample_view(STACK, index, p);
        if (colour.w > 0)
            sums += (float2)(compute_mismatch(colour, colours[i], colours[i].w), 1);
    }
    scores[get_global_id(0)] = sums;
}

// Range: (`points`, `indices`). Writes the robustly weighted terms of one Gauss-Newton step:
// (gx gx, gy gy, gx gy, gx d, gy d, mismatch, 1, 0), with g the view's gradient.
kernel __attribute__((vec_type_hint(float4))) void
linearise_points(STACK_PARAMETERS, global const int *indices, global const float2 *points,
                 global const float4 *colours, global const Projection *warps,
                 global float8 *terms) {
    const int i = get_global_id(0), slot = get_global_id(1), index = indices[slot];
    const float2 p = project_point(warps[slot], points[i]);
    const float4 left = sample_view(STACK, index, p - (float2)(1, 0));
    const float4 right = sample_view(STACK, index, p + (float2)(1, 0));
    const float4 top = sample_view(STACK, index, p - (float2)(0, 1));
    const float4 bottom = sample_view(STACK, index, p + (float2)(0, 1));
    const float4 centre = sample_view(STACK, index, p);
    float8 result = 0;
    if (left.w * right.w * top.w * bottom.w > 0) {
        const float3 gx = 0.5f * (right - left).xyz, gy = 0.5f * (bottom - top).xyz;
        const float3 d = (colours[i] - centre).xyz;
        const float mismatch = compute_mismatch(centre, colours[i], colours[i].w);
        const float weight =
            (1 - mismatch) * (1 - compute_mismatch(centre, colours[i], 2 * colours[i].w));
        result = (float8)(weight * (float4)(dot(gx, gx), dot(gy, gy), dot(gx, gy), dot(gx, d)),
                          weight * dot(gy, d), mismatch, 1, 0);
    }
    terms[slot * get_global_size(0) + i] = result;
}

// Range: the pixels of `active`, which are `lattice.z` apart from `lattice.xy` on. The reference is
// the first view from `lattice.w` on that shows the pixel under the layer's warps. Writes the mean
// colour of the views that agree with it (w: the tolerance, or 0), and its mismatch with the other
// views and their total weight, under the layer's warps (xy) and the background's (zw).
kernel __attribute__((vec_type_hint(float4))) void
measure_consistency(STACK_PARAMETERS, global const Projection *warps, global const float *qualities,
                    int4 lattice, global const uchar *active, global float4 *colours,
                    global float4 *sums) {
    const int2 pixel = (int2)(get_global_id(0), get_global_id(1));
    const int i = pixel.y * get_global_size(0) + pixel.x;
    const float2 point = convert_float2(lattice.z * pixel + lattice.xy);
    float4 reference = 0, total = 0, mean = 0;
    float2 behind = 0;
    int index = lattice.w;
    for (; index < layout.view_count && active[i]; index++) {
        if (qualities[index] <= 0) continue;
        behind = project_point(warps[index], point);
        reference = sample_view(STACK, index, behind);
        if (reference.w > 0) break;
    }
    if (reference.w > 0) {
        const float tolerance = compute_tolerance(STACK, index, behind);
        behind -= sample_residual(STACK, index, behind - sample_residual(STACK, index, behind));
        mean = qualities[index] * 0.25f * (float4)(reference.xyz, 1);
        float4 sides = 0;
        int own_count = 0, rear_count = 0;
        for (int other = lattice.w; other < layout.view_count; other++) {
            if (other == index || qualities[other] <= 0) continue;
            const float distance = views[other].time - views[index].time;
            const float weight = qualities[other] * compute_time_weight(distance) * TIME_SCALE / 2;
            if (own_count < MAX_COMPARISONS) {
                const float4 own = sample_view(STACK, other, project_point(warps[other], point));
                const float mismatch = compute_mismatch(own, reference, tolerance);
                if (own.w > 0) {
                    total.xy += weight * (float2)(mismatch, 1), own_count++;
                    mean += weight * (1 - mismatch) * (float4)(own.xyz, 1);
                }
            }
            if (rear_count < MAX_COMPARISONS) {
                const float2 position = behind + sample_residual(STACK, other, behind);
                const float4 rear = sample_view(STACK, other, position);
                const float2 term =
                    weight * (float2)(compute_mismatch(rear, reference, tolerance), 1);
                if (rear.w > 0) {
                    sides += distance < 0 ? (float4)(term, 0, 0) : (float4)(0, 0, term);
                    rear_count++;
                }
            }
        }
        // Background that is occluded on one side of the reference still matches on the other.
        total.zw = sides.xy + sides.zw;
        const float prior = SIDE_PRIOR * total.z / max(total.w, 1e-6f);
        const float2 means = (sides.xz + prior) / (sides.yw + SIDE_PRIOR);
        total.z = min(means.x, means.y) * total.w;
        mean = (float4)(mean.xyz / mean.w, tolerance);
    }
    colours[i] = mean, sums[i] = total;
}

// Range: the pixels of `guide`. A 5 x 5 joint bilateral filter of `values` with taps `step` apart.
kernel __attribute__((vec_type_hint(float4))) void
filter_by_colour(global const float4 *guide, global const float2 *values, int step, float tolerance,
                 global float2 *result) {
    const int2 pixel = (int2)(get_global_id(0), get_global_id(1));
    const int4 window = (int4)(0, 0, get_global_size(0), get_global_size(1));
    const int i = get_pixel_index(window, pixel);
    float2 sum = 0;
    float total = 1e-6f;
    for (int y = -2; y <= 2; y++)
        for (int x = -2; x <= 2; x++) {
            const int j = get_pixel_index(window, pixel + step * (int2)(x, y));
            const float similarity = 1 - compute_mismatch(guide[i], guide[j], tolerance);
            const float weight = guide[j].w > 0 ? similarity * similarity : 0;
            sum += weight * values[j], total += weight;
        }
    result[i] = sum / total;
}

// Range: the pixels of `window`. Finds the colour on which most views agree, under `warps` or, if
// that is null, the background's motion. `priors` (views, height, width) weights each sample.
// Replaces `priors` by the blending weights, and writes the colour (w: the weight that agrees with
// it) and the weight that agrees with `estimate`, with the total weight.
kernel __attribute__((vec_type_hint(float4))) void
find_consensus(STACK_PARAMETERS, global const Projection *warps, int4 window,
               global const float4 *estimate, global float *priors, global float4 *colours,
               global float2 *agreements) {
    const int2 pixel = (int2)(get_global_id(0), get_global_id(1));
    const float2 point = convert_float2(pixel + window.xy);
    const int i = pixel.y * window.z + pixel.x, area = window.z * window.w;
    float4 samples[MAX_VIEWS];
    int indices[MAX_VIEWS], count = 0;
    float2 agreement = 0;
    for (int index = 0; index < layout.view_count; index++) {
        const float prior = priors[index * area + i];
        priors[index * area + i] = 0;
        if (prior <= 0) continue;
        const float2 p = warps ? project_point(warps[index], point)
                               : point + sample_residual(STACK, index, point);
        float4 colour = sample_view(STACK, index, p);
        if (colour.w <= 0) continue;
        colour.w *= prior * compute_time_weight(views[index].time);
        const float tolerance = ESTIMATE_TOLERANCE * layout.tolerance;
        agreement += colour.w * (float2)(1 - compute_mismatch(colour, estimate[i], tolerance), 1);
        samples[count] = colour, indices[count++] = index;
    }
    float4 mode = 0;
    for (int a = 0; a < count; a++) {
        float votes = (SELF_VOTE - 1) * samples[a].w;
        for (int b = 0; b < count; b++)
            votes +=
                samples[b].w * (1 - compute_mismatch(samples[a], samples[b], layout.tolerance));
        if (votes > mode.w) mode = (float4)(samples[a].xyz, votes);
    }
    float4 sum = 0;
    float remaining[2] = {BLENDED_VIEWS, BLENDED_VIEWS};
    for (int a = 0; a < count; a++) {
        const float similarity = 1 - compute_mismatch(samples[a], mode, 2 * layout.tolerance);
        const float time = views[indices[a]].time;
        const float opacity = samples[a].w / compute_time_weight(time) * similarity * similarity;
        const float share = min(opacity, remaining[time > 0]);
        const float weight = share / max(fabs(time), 1.0f);
        remaining[time > 0] -= share;
        priors[indices[a] * area + i] = weight;
        sum += weight * (float4)(samples[a].xyz, 1);
    }
    colours[i] = (float4)(sum.xyz / max(sum.w, 1e-12f), mode.w);
    agreements[i] = agreement;
}
