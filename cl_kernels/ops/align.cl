// One Gauss-Newton step of direct alignment, on grey images at the working scale that are NaN
// where masked. The range of both kernels is the cells of a grid, each 4 x 4 working pixels.

#define GRADIENT_UNCERTAINTY 0.02f  // error variance for each unit of squared gradient
#define MIN_VALID_PIXELS 4          // of a cell whose error is reported

typedef struct {
    int2 origin;  // of the first cell, in working pixels
    int scale;    // canvas pixels per working pixel
} AlignmentGrid;

typedef struct {
    float smoothness_weight, error_tolerance;
} AlignmentWeights;

// Keys' cubic kernel with a = -0.6, for the four taps round the fraction `f`.
inline float4 compute_cubic_weights(float f) {
    return (((float4)(-0.6f, 1.4f, -1.4f, 0.6f) * f + (float4)(1.2f, -2.4f, 1.8f, -0.6f)) * f +
            (float4)(-0.6f, 0, 0.6f, 0)) * f + (float4)(0, 1, 0, 0);
}

// Returns NaN if a tap is outside `window`.
inline float sample_cubic(global const float *grey, int4 window, float2 position) {
    const float2 base = floor(position), first = base - convert_float2(window.xy + 1);
    if (!(first.x >= 0 && first.y >= 0 && first.x + 4 <= window.z && first.y + 4 <= window.w))
        return NAN;
    const int stride = window.z;
    grey += (int)first.y * stride + (int)first.x;
    const float4 y = compute_cubic_weights(position.y - base.y);
    return dot(compute_cubic_weights(position.x - base.x),
               y.x * vload4(0, grey) + y.y * vload4(0, grey + stride) +
                   y.z * vload4(0, grey + 2 * stride) + y.w * vload4(0, grey + 3 * stride));
}

inline float sum4(float4 v) { return v.x + v.y + v.z + v.w; }

// With d = target - source and g the target's gradient, writes three float4 of sums for each cell:
// (1, d, d d, 0), (gx, gy, gx d, gy d) and (gx gx, gy gy, gx gy, 0). Windows are in working pixels.
kernel __attribute__((vec_type_hint(float4))) void
measure_cells(global const float *target, int4 target_window, global const float *source,
              int4 source_window, global const float2 *positions, global const float *confidence,
              AlignmentGrid grid, global float4 *sums) {
    const int2 node = (int2)(get_global_id(0), get_global_id(1));
    const int2 size = (int2)(get_global_size(0), get_global_size(1));
    const int i = node.y * size.x + node.x, stride = target_window.z;
    float4 n = 0, sd = 0, dd = 0, sx = 0, sy = 0, xd = 0, yd = 0, xx = 0, yy = 0, xy = 0;
    if (confidence[i] > 0) {
        const int2 low = max(node - 1, 0), high = min(node + 1, size - 1);
        const float2 span = convert_float2(4 * grid.scale * (high - low));
        const float2 step_x =
            (positions[node.y * size.x + high.x] - positions[node.y * size.x + low.x]) / span.x;
        const float2 step_y =
            (positions[high.y * size.x + node.x] - positions[low.y * size.x + node.x]) / span.y;
        float2 p = (positions[i] + 0.5f) / (float)grid.scale - 0.5f - 1.5f * (step_x + step_y);
        global const float *t = target + get_pixel_index(target_window, grid.origin + 4 * node);
        for (int row = 0; row < 4; row++, t += stride, p += step_y) {
            float4 gx = (8 * (vload4(0, t + 1) - vload4(0, t - 1)) - vload4(0, t + 2) +
                         vload4(0, t - 2)) * (1.0f / 12);
            float4 gy = (8 * (vload4(0, t + stride) - vload4(0, t - stride)) -
                         vload4(0, t + 2 * stride) + vload4(0, t - 2 * stride)) * (1.0f / 12);
            float4 d = vload4(0, t) - (float4)(sample_cubic(source, source_window, p),
                                               sample_cubic(source, source_window, p + step_x),
                                               sample_cubic(source, source_window, p + 2 * step_x),
                                               sample_cubic(source, source_window, p + 3 * step_x));
            const int4 masked = isnan(d + gx + gy);
            d = select(d, 0, masked), gx = select(gx, 0, masked), gy = select(gy, 0, masked);
            n += select((float4)(1), 0, masked);
            sd += d, dd += d * d, sx += gx, sy += gy, xd += gx * d, yd += gy * d;
            xx += gx * gx, yy += gy * gy, xy += gx * gy;
        }
    }
    sums[3 * i] = (float4)(sum4(n), sum4(sd), sum4(dd), 0);
    sums[3 * i + 1] = (float4)(sum4(sx), sum4(sy), sum4(xd), sum4(yd));
    sums[3 * i + 2] = (float4)(sum4(xx), sum4(yy), sum4(xy), 0);
}

// Removes the mean difference over 3 x 3 cells, and writes each cell's robustly weighted equation
// for solve_poisson and its mean squared error.
kernel __attribute__((vec_type_hint(float4))) void
build_cell_equations(global const float4 *sums, global const float *confidence,
                     AlignmentWeights weights, global float4 *diagonal, global float *cross_term,
                     global float4 *right_hand_side, global float *errors) {
    const int2 node = (int2)(get_global_id(0), get_global_id(1));
    const int4 grid = (int4)(0, 0, get_global_size(0), get_global_size(1));
    const int i = get_pixel_index(grid, node);
    float4 pooled = 0;
    for (int y = -1; y <= 1 && confidence[i] > 0; y++)
        for (int x = -1; x <= 1; x++)
            pooled += sums[3 * get_pixel_index(grid, node + (int2)(x, y))];
    const float4 cell = sums[3 * i], gradient = sums[3 * i + 1], tensor = sums[3 * i + 2];
    const float bias = pooled.y / max(pooled.x, 1.0f), count = max(cell.x, 1.0f);
    const float error = max(cell.z - 2 * bias * cell.y + bias * bias * cell.x, 0.0f) / count;
    const float uncertainty = error + GRADIENT_UNCERTAINTY * (tensor.x + tensor.y) / count;
    const float variance = weights.error_tolerance * weights.error_tolerance;
    const float weight = confidence[i] / (weights.smoothness_weight * (1 + uncertainty / variance));
    diagonal[i] = (float4)(weight * tensor.xy + 1e-5f, 1, 1);
    cross_term[i] = weight * tensor.z;
    right_hand_side[i] = (float4)(weight * (gradient.zw - bias * gradient.xy), 0, 0);
    errors[i] = cell.x >= MIN_VALID_PIXELS ? error : NAN;
}
