// Sample a source frame through a warp. An image is groups of four channels over a window, and is
// NaN where it must not be sampled. Its `labels`, which may be null, hold each pixel's foreground
// coverage (x) and the dilation of that (y). sample.py documents the members of each struct.

typedef struct {
    int4 window;
    int group_count;
} ImageLayout;

typedef struct {
    int4 cells;
    int2 canvas_size;
    int cell_size, is_foreground;
} LayerGrid;

typedef struct {
    float4 gain, lift;
    int4 field_cells;
    float black_offset;
    int is_scene_linear;
} Illumination;

typedef struct {
    float required_source_count, grain_fraction, is_clean_plate;
} SourceContribution;

// Six Lanczos-3 weights for the fraction `f`: a polynomial fit within 0.0002 that sums to 1.
inline float8 compute_lanczos_weights(float f) {
    const float g = f - 0.5f, even = g * g;
    const float8 a = (float8)(0.09795f, -0.54345f, 0.44550f, 0.44550f, -0.54345f, 0.09795f, 0, 0);
    const float8 b = (float8)(-0.25513f, 0.72332f, -1.34405f, 1.34405f, -0.72332f, 0.25513f, 0, 0);
    const float8 c = (float8)(0.02941f, 0.10716f, -0.13657f, -0.13657f, 0.10716f, 0.02941f, 0, 0);
    const float8 d = (float8)(0.20001f, -0.42731f, 0.71424f, -0.71424f, 0.42731f, -0.20001f, 0, 0);
    const float8 linear = (float8)(0, 0, 1 - f, f, 0, 0, 0, 0);
    return linear + (0.25f - even) * (a + g * b + even * (c + g * d));
}

inline bool is_on_canvas(float2 p, int2 canvas_size) {
    return p.x >= -1 && p.y >= -1 && p.x <= canvas_size.x && p.y <= canvas_size.y;
}

// Returns `value`, but at least a tenth of `reference` where that is not negative.
inline float4 limit_undershoot(float4 value, float4 reference) {
    return select(max(value, 0.1f * reference), value, reference < 0);
}

// Also writes the minimum (lo) and maximum (hi) of the four taps to `range`.
inline float4 sample_bilinear(global const float4 *source, int4 window, float2 position,
                              float8 *range) {
    const float2 base = floor(position), f = position - base;
    const int2 p = convert_int2(base) - window.xy;
    const int4 ends = clamp((int4)(p, p + 1), (int4)(0), window.zwzw - 1);
    global const float4 *top = source + ends.y * window.z, *bottom = source + ends.w * window.z;
    const float4 a = top[ends.x], b = top[ends.z], c = bottom[ends.x], d = bottom[ends.z];
    const float4 upper = a + f.x * (b - a);
    *range = (float8)(min(min(a, b), min(c, d)), max(max(a, b), max(c, d)));
    return upper + f.y * (c + f.x * (d - c) - upper);
}

// Masked taps take the bilinear value. With `knee` above 0 the taps are filtered on a roughly
// logarithmic scale, since a scene-linear highlight would otherwise ring into its dark neighbours.
inline float4 sample_lanczos(global const float4 *source, int4 window, float2 position,
                             float knee) {
    float8 range;
    const float4 centre = sample_bilinear(source, window, position, &range);
    if (isnan(centre.x)) return centre;
    const float2 base = floor(position);
    const int2 p = convert_int2(base) - 2 - window.xy;
    const bool inside = p.x >= 0 && p.x + 6 <= window.z;
    const int8 edge = inside ? 0 : clamp(p.x + (int8)(0, 1, 2, 3, 4, 5, 0, 0), 0, window.z - 1);
    const float8 x = compute_lanczos_weights(position.x - base.x);
    const float8 y = compute_lanczos_weights(position.y - base.y);
    const float8 pair = (float8)(centre, centre);
    const float4 pivot = knee > 0 ? sqrt((fabs(range.lo) + knee) * (fabs(range.hi) + knee)) : 1;
    float8 left = 0, middle = 0, right = 0;
#define ADD_TAPS(sum, weight, column, first, second)                      \
    taps = inside ? vload8(0, (global const float *)(row + p.x + column)) \
                  : (float8)(row[edge.first], row[edge.second]);          \
    taps = select(taps, pair, isnan(taps));                               \
    sum += weight * (knee > 0 ? taps / (fabs(taps) + (float8)(pivot, pivot)) : taps);
#define ADD_ROW(index, weight)                                                              \
    {                                                                                       \
        global const float4 *row = source + clamp(p.y + index, 0, window.w - 1) * window.z; \
        float8 taps;                                                                        \
        ADD_TAPS(left, weight, 0, s0, s1)                                                   \
        ADD_TAPS(middle, weight, 2, s2, s3)                                                 \
        ADD_TAPS(right, weight, 4, s4, s5)                                                  \
    }
    ADD_ROW(0, y.s0) ADD_ROW(1, y.s1) ADD_ROW(2, y.s2)
    ADD_ROW(3, y.s3) ADD_ROW(4, y.s4) ADD_ROW(5, y.s5)
    const float8 sum = left * x.s00001111 + middle * x.s22223333 + right * x.s44445555;
    const float4 value = sum.lo + sum.hi;
    if (knee <= 0) return limit_undershoot(value, range.lo);
    const float4 linear = pivot * value / max(1 - fabs(value), 1e-6f);
    const float8 margin = 0.5f * (fabs(range) + knee);
    return limit_undershoot(clamp(linear, range.lo - margin.lo, range.hi + margin.hi), range.lo);
}

// Returns the bilinear foreground coverage, 0 to 1.
inline float sample_foreground(global const uchar2 *labels, int4 window, float2 position) {
    const float2 base = floor(position), f = position - base;
    const int2 p = convert_int2(base);
    const float2 left = (float2)(labels[get_pixel_index(window, p)].x,
                                 labels[get_pixel_index(window, p + (int2)(0, 1))].x);
    const float2 right = (float2)(labels[get_pixel_index(window, p + (int2)(1, 0))].x,
                                  labels[get_pixel_index(window, p + 1)].x);
    const float2 rows = mix(left, right, f.x);
    return mix(rows.x, rows.y, f.y) / 255;
}

// Range: `points`. Writes channel group 0 at each, or NaN, from `values[first_index]` on.
kernel __attribute__((vec_type_hint(float4))) void
sample_points(global const float4 *source, int4 window, int2 canvas_size,
              global const float2 *points, global float4 *values, int first_index) {
    const float2 p = points[get_global_id(0)];
    values[first_index + get_global_id(0)] =
        is_on_canvas(p, canvas_size) ? sample_lanczos(source, window, p, 0) : NAN;
}

// Range: (`points`, channel groups). Writes each group at each point, or NaN.
kernel __attribute__((vec_type_hint(float4))) void
sample_groups(global const float4 *source, int4 window, int2 canvas_size, float knee,
              global const float2 *points, global float4 *values) {
    const float2 p = points[get_global_id(0)];
    const size_t group = get_global_id(1);
    source += group * window.z * window.w;
    values[group * get_global_size(0) + get_global_id(0)] =
        is_on_canvas(p, canvas_size) ? sample_lanczos(source, window, p, group ? 0 : knee) : NAN;
}

// Range: `coarse_cells`, each 2 x 2 cells of `grid`. Compares target t and source s at 8 pixels of
// each, where both show the grid's layer. Writes the sums (t, count), s, (t - s)^2, s^2 and
// (t - s) s, which give the error under any gain.
kernel __attribute__((vec_type_hint(float4))) void
compare_cells(global const float4 *target, global const uchar2 *target_labels,
              ImageLayout target_layout, global const float4 *source, global const uchar2 *labels,
              ImageLayout layout, global const float2 *positions, LayerGrid grid,
              global const int2 *coarse_cells, global float4 *sums, int source_index) {
    const int i = get_global_id(0), cell_count = get_global_size(0);
    const int2 corner = coarse_cells[i] * 2 * grid.cell_size + grid.cell_size / 4;
    const int2 size = grid.cells.zw;
    const float2 node = convert_to_nodes(corner, grid.cells, 1.0f / grid.cell_size);
    const float2 origin = interpolate_position(positions, size, node);
    const float2 dx =
        (interpolate_position(positions, size, node + (float2)(1.5f, 0)) - origin) / 3;
    const float2 dy =
        (interpolate_position(positions, size, node + (float2)(0, 1.5f)) - origin) / 3;
    float4 st = 0, ss = 0, dd = 0, s2 = 0, ds = 0;
    float8 range;
    for (int k = 0; k < 8; k++) {
        const int row = k >> 1, column = 2 * (k & 1) + (row & 1);
        const int2 pixel = corner + (int2)(column, row) * (grid.cell_size / 2);
        if (pixel.x >= grid.canvas_size.x || pixel.y >= grid.canvas_size.y) continue;
        const int j = get_pixel_index(target_layout.window, pixel);
        const float4 t = target[j];
        if (isnan(t.x) || (target_labels && target_labels[j].x > 127) != grid.is_foreground)
            continue;
        const float2 p = origin + (float)column * dx + (float)row * dy;
        if (!is_on_canvas(p, grid.canvas_size)) continue;
        if (labels && !grid.is_foreground &&
            labels[get_pixel_index(layout.window, convert_int2(p))].y > 127)
            continue;
        const float4 s = sample_bilinear(source, layout.window, p, &range), d = t - s;
        if (isnan(s.x)) continue;
        st += (float4)(t.xyz, 1), ss += s, dd += d * d, s2 += s * s, ds += d * s;
    }
    sums += source_index * 5 * cell_count + i;
    sums[0] = st, sums[cell_count] = ss, sums[2 * cell_count] = dd;
    sums[3 * cell_count] = s2, sums[4 * cell_count] = ds;
}

// Range: (rows of a cell, `cells`). Adds one source to each pixel of `output` whose count is below
// the required count. `field` holds the change of illumination (xyz) and the source's weight (w).
kernel __attribute__((vec_type_hint(float4))) void
accumulate_source(global const float4 *source, global const uchar2 *labels, ImageLayout layout,
                  global const float2 *positions, LayerGrid grid, global const float4 *field,
                  Illumination illumination, global const int2 *cells,
                  SourceContribution contribution, int4 output, global float *counts,
                  global float4 *colours, global float4 *totals) {
    const int2 start = cells[get_global_id(1)] * grid.cell_size + (int2)(0, get_global_id(0));
    if (start.y < output.y || start.y >= output.y + output.w) return;
    const int4 window = layout.window, field_cells = illumination.field_cells;
    const float required_count = contribution.required_source_count;
    const float knee = illumination.is_scene_linear ? illumination.black_offset : 0;
    // The warp and the field are linearised across one cell.
    const float per_pixel = 1.0f / grid.cell_size;
    const float2 node = convert_to_nodes(start, grid.cells, per_pixel);
    const float2 left = interpolate_position(positions, grid.cells.zw, node);
    const float2 step =
        (interpolate_position(positions, grid.cells.zw, node + (float2)(1, 0)) - left) * per_pixel;
    const float2 coarse = convert_to_nodes(start, field_cells, 0.5f * per_pixel);
    const float2 last = convert_float2(field_cells.zw - 1);
    const float4 left_field = interpolate_field(field, field_cells.zw, clamp(coarse, 0, last));
    const float2 next = clamp(coarse + (float2)(0.5f, 0), 0, last);
    const float4 field_step =
        (interpolate_field(field, field_cells.zw, next) - left_field) * per_pixel;
    const int end = min(grid.cell_size, output.x + output.z - start.x);
    for (int x = max(0, output.x - start.x); x < end; x++) {
        const int i = (start.y - output.y) * output.z + start.x + x - output.x;
        const float2 p = left + (float)x * step;
        if (counts[i] >= required_count || !is_on_canvas(p, grid.canvas_size)) continue;
        float4 colour = sample_lanczos(source, window, p, knee);
        if (isnan(colour.x)) continue;
        float coverage = !grid.is_foreground;
        if (labels && grid.is_foreground) coverage = sample_foreground(labels, window, p);
        else if (labels)
            coverage = 1 - labels[get_pixel_index(window, convert_int2(p + 0.5f))].y / 255.0f;
        const float4 local_field = left_field + (float)x * field_step;
        float4 corrected = colour * illumination.gain + illumination.lift;
        corrected.xyz += local_field.xyz * (fabs(corrected.xyz) + illumination.black_offset);
        colour = limit_undershoot(corrected, colour);
        const float unlabelled_weight = local_field.w * min(required_count - counts[i], 1.0f);
        const float weight = unlabelled_weight * coverage;
        counts[i] += grid.is_foreground ? 1 : coverage;
        totals[i] += (float4)(weight, weight * weight * contribution.grain_fraction,
                              weight * contribution.is_clean_plate, unlabelled_weight);
        colours[i] += weight * colour;
        for (int group = 1; group < layout.group_count; group++)
            colours[(size_t)group * output.z * output.w + i] +=
                weight * sample_lanczos(source + (size_t)group * window.z * window.w, window, p, 0);
    }
}

// Range: (width, height, channel groups) of `output`. Copies the source, and adds to group 0 its
// weighted second differences along `offsets`. A masked tap adds nothing.
kernel __attribute__((vec_type_hint(float4))) void
filter_sharpness(global const float4 *source, global const uchar2 *labels, ImageLayout layout,
                 global const int2 *offsets, global const float *weights, int offset_count,
                 int4 output, global float4 *result, global uchar2 *result_labels) {
    const int4 window = layout.window;
    const int2 p = output.xy + (int2)(get_global_id(0), get_global_id(1));
    const size_t group = get_global_id(2);
    const int source_index = get_pixel_index(window, p), result_index = get_pixel_index(output, p);
    const float4 centre = source[group * window.z * window.w + source_index];
    float4 sum = centre;
    for (int i = 0; i < offset_count && !group && !isnan(centre.x); i++) {
        const float4 a = source[get_pixel_index(window, p + offsets[i])] - centre;
        const float4 b = source[get_pixel_index(window, p - offsets[i])] - centre;
        sum += weights[i] * (select(a, 0, isnan(a)) + select(b, 0, isnan(b)));
    }
    const float4 minimum = centre - 0.5f * fabs(centre);  // limits undershoot beside a highlight
    result[group * output.z * output.w + result_index] = sum < minimum ? minimum : sum;
    if (labels && !group) result_labels[result_index] = labels[source_index];
}
