// Convert a window of a plate from its pixel type to float. Masked and infinite pixels become NaN.

#define MAX_MAGNITUDE 1e15f  // larger values count as infinite, since sums of squares overflow

typedef struct {
    int type;  // 0 to 3: uchar, ushort, half, float
    int channel_count;
} PixelFormat;

#define DISPATCH_PIXEL_TYPE(body)                       \
    switch (format.type) {                              \
        case 0: body(LOAD_UCHAR, 1.0f / 255); break;    \
        case 1: body(LOAD_USHORT, 1.0f / 65535); break; \
        case 2: body(LOAD_HALF, 1.0f); break;           \
        default: body(LOAD_FLOAT, 1.0f);                \
    }
#define LOAD_UCHAR(i) pixels[i]
#define LOAD_USHORT(i) ((global const ushort *)pixels)[i]
#define LOAD_HALF(i) vload_half(i, (global const half *)pixels)
#define LOAD_FLOAT(i) ((global const float *)pixels)[i]

// Range: (width, height, channel groups). `channel_order` is the channel of each component.
kernel __attribute__((vec_type_hint(float4))) void
pack_colour(global const uchar *pixels, PixelFormat format, global const int4 *channel_order,
            global const uchar *occlusion_mask, global float4 *channel_groups) {
    const size_t i = get_global_id(1) * get_global_size(0) + get_global_id(0);
    const size_t group = get_global_id(2), base = i * format.channel_count;
    const int4 c = channel_order[group];
    float4 value;
#define LOAD_GROUP(load, unit)                                                                \
    value = (float4)(load(base + c.x), load(base + c.y), load(base + c.z), load(base + c.w)); \
    value *= (unit)
    DISPATCH_PIXEL_TYPE(LOAD_GROUP)
    // Only the colour can invalidate a pixel: an infinite depth is sampled as zero.
    const float magnitude = fabs(value.x) + fabs(value.y) + fabs(value.z);
    const bool is_masked = occlusion_mask[i] || (group == 0 && !(magnitude < MAX_MAGNITUDE));
    channel_groups[group * get_global_size(0) * get_global_size(1) + i] =
        is_masked ? (float4)(NAN) : select((float4)(0), value, isfinite(value));
}

// Range: the working pixels. Each is the mean luma of `scale` x `scale` pixels.
kernel __attribute__((vec_type_hint(float4))) void
pack_grey(global const uchar *pixels, PixelFormat format, int width, int scale,
          global float *grey) {
    const int channel_count = format.channel_count, step = channel_count >= 3;
    const size_t base = (get_global_id(1) * width + get_global_id(0)) * scale * channel_count;
    float sum = 0;
#define SUM_BLOCK(load, unit)                                                            \
    for (int row = 0; row < scale; row++)                                                \
        for (int column = 0; column < scale; column++) {                                 \
            const size_t j = base + (row * width + column) * channel_count;              \
            sum += 0.3f * load(j) + 0.55f * load(j + step) + 0.15f * load(j + 2 * step); \
        }                                                                                \
    sum *= (unit) / (scale * scale)
    DISPATCH_PIXEL_TYPE(SUM_BLOCK)
    grey[get_global_id(1) * get_global_size(0) + get_global_id(0)] =
        fabs(sum) < MAX_MAGNITUDE ? sum : NAN;
}

// Range: the working pixels. Each is the tone-mapped mean colour of `scale` x `scale` pixels, with
// 255 in w; or zero if that mean is not finite. `tone` is a ToneCurve's 1 / knee, black, contrast.
kernel __attribute__((vec_type_hint(float4))) void
pack_tone_mapped(global const uchar *pixels, PixelFormat format, int width, int scale, float4 tone,
                 global uchar4 *colour) {
    const int channel_count = format.channel_count, step = channel_count >= 3;
    const size_t base = (get_global_id(1) * width + get_global_id(0)) * scale * channel_count;
    float4 sum = 0;
#define SUM_COLOUR_BLOCK(load, unit)                                         \
    for (int row = 0; row < scale; row++)                                    \
        for (int column = 0; column < scale; column++) {                     \
            const size_t j = base + (row * width + column) * channel_count;  \
            sum += (float4)(load(j), load(j + step), load(j + 2 * step), 0); \
        }                                                                    \
    sum *= (unit) / (scale * scale)
    DISPATCH_PIXEL_TYPE(SUM_COLOUR_BLOCK)
    const float4 x = fmin(fabs(sum) * tone.x, MAX_MAGNITUDE);
    float4 mapped = (copysign(native_log(x + native_sqrt(x * x + 1)), sum) - tone.y) * tone.z;
    mapped.w = 255;
    const bool is_finite = fabs(sum.x) + fabs(sum.y) + fabs(sum.z) < MAX_MAGNITUDE;
    colour[get_global_id(1) * get_global_size(0) + get_global_id(0)] =
        is_finite ? convert_uchar4(clamp(mapped, 0.0f, 255.0f) + 0.5f) : (uchar4)(0);
}
