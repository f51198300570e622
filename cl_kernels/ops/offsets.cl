// Exhaustive comparison of tiles of a target image with source images, at every offset in a range.
// A voxel is seven features, and in its last component 1 if it may be copied, else 0.

#define MIN_VALID_FRACTION 0.7f

// Range: offsets in x and y from `first_offset`, and sources. Tile t has the `points` from
// `starts[t]` to `starts[t + 1]`. Writes the mean squared difference of each tile, less
// `bias_tolerance` times its squared mean difference; or -1 if too little of it may be copied.
kernel __attribute__((vec_type_hint(float8))) void
compare_tiles(global const float8 *sources, int2 size, int2 first_offset, global const int2 *points,
              global const float8 *targets, global const int *starts, int tile_count,
              float8 bias_tolerance, global float *costs) {
    const int2 index = (int2)(get_global_id(0), get_global_id(1)), offset = first_offset + index;
    const size_t stride = get_global_size(0) * get_global_size(1) * get_global_size(2);
    global const float8 *source = sources + get_global_id(2) * size.x * size.y;
    costs += (get_global_id(2) * get_global_size(1) + index.y) * get_global_size(0) + index.x;
    for (int tile = 0; tile < tile_count; tile++) {
        float8 sum = 0, squares = 0;
        float count = 0;
        for (int i = starts[tile]; i < starts[tile + 1]; i++) {
            const int x = points[i].x + offset.x, y = points[i].y + offset.y;
            if (x < 0 || y < 0 || x >= size.x || y >= size.y) continue;
            const float8 voxel = source[y * size.x + x];
            const float8 difference = (voxel - targets[i]) * voxel.s7;
            sum += difference, squares += difference * difference, count += voxel.s7;
        }
        const float8 errors = squares - bias_tolerance * sum * sum / max(count, 1.0f);
        const bool is_valid = count >= MIN_VALID_FRACTION * (starts[tile + 1] - starts[tile]);
        costs[tile * stride] = is_valid ? max(sum4(errors.lo + errors.hi), 0.0f) / count : -1;
    }
}
