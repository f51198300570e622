// Functions that several kernels share.
//
// A window is an int4 (x, y, width, height) on the canvas. Positions are in full-size canvas
// pixels, with pixel centres at integers. A grid has a node at the centre of each square cell.

kernel void compute_squares(global int *squares) {
    const int i = get_global_id(0);
    squares[i] = i * i;
}

inline uint hash_integer(uint x) {
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15)) * 0x846ca68bU;
    return x ^ (x >> 16);
}

// Returns the row-major index of `pixel` in `window`, clamped to its edges.
inline int get_pixel_index(int4 window, int2 pixel) {
    const int2 p = clamp(pixel - window.xy, (int2)(0), window.zw - 1);
    return p.y * window.z + p.x;
}

// Defines bilinear interpolation at a position in node units. It extrapolates past the outer nodes.
#define DEFINE_NODE_INTERPOLATION(name, type)                                        \
    inline type name(global const type *nodes, int2 size, float2 position) {         \
        const int2 i = clamp(convert_int2(position), (int2)(0), size - 2);           \
        const float2 f = position - convert_float2(i);                               \
        global const type *top = nodes + i.y * size.x + i.x, *bottom = top + size.x; \
        const type upper = top[0] + f.x * (top[1] - top[0]);                         \
        return upper + f.y * (bottom[0] + f.x * (bottom[1] - bottom[0]) - upper);    \
    }
DEFINE_NODE_INTERPOLATION(interpolate_position, float2)
DEFINE_NODE_INTERPOLATION(interpolate_field, float4)

// Returns `pixel` in the node units of the grid whose window, in cells, is `cells`.
inline float2 convert_to_nodes(int2 pixel, int4 cells, float cells_per_pixel) {
    return (convert_float2(pixel) + 0.5f) * cells_per_pixel - 0.5f - convert_float2(cells.xy);
}
