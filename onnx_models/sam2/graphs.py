"""SAM 2.1 tiny (Ravi et al., 2024) as ONNX graphs that take images of any shape.

Feature maps are (rows, columns, channels), so every 1x1 convolution is a matrix product. Each
`build_` function adds to the empty graph `g` and returns the ONNX file. Existing installs hold
built files: if one changes, its tensor names included, increment `build.GRAPHS_VERSION`.
"""

from collections.abc import Callable

import numpy as np

from cleanplate.onnx_models.arrays import Array
from cleanplate.onnx_models.runtime.graph import CONTRIB, Graph, Layer, Value, compose_layers
from cleanplate.onnx_models.runtime.weights import Weights, add_image_input

POOLING_BLOCKS = 1, 3, 10  # the blocks that halve the map and double its channels
GLOBAL_ATTENTION_BLOCKS = 5, 7, 9
HEAD_CHANNEL_COUNT = 96


def build_image_encoder(g: Graph, weights: Weights) -> bytes:
    """Build the Hiera backbone and neck: a uint8 sRGB image to maps at strides 4, 8 and 16."""
    planes = add_image_input(g, "image")
    position = g.add_input("position", "rows", "columns", 96)
    window = g.add_input("window", 2, dtype=np.int64)  # of the third stage: rows and columns, even
    backbone, neck = weights / "vision_encoder.backbone", weights / "vision_encoder.neck.convs"
    x = g.add_op(
        "Conv", planes, *backbone.get_layer("patch_embed.projection"), strides=[4, 4], pads=[3] * 4
    )
    x = g.add_sum(_convert_from_nchw(g, x), position)

    windows = [g.concat_shape(8, 8), g.concat_shape(4, 4), window, g.add_op("Div", window, [2, 2])]
    stages: list[Value] = []
    for index in range(12):
        shape = None if index in GLOBAL_ATTENTION_BLOCKS else windows[len(stages)]
        if index in POOLING_BLOCKS:
            stages.append(x)
        x = _add_hiera_block(
            g, backbone / f"blocks.{index}", x, shape, downsample=index in POOLING_BLOCKS
        )

    coarsest = g.add_op("Unsqueeze", g.add_linear(x, neck.get_linear("0")), [1, 3])
    coarsest = g.add_op("Expand", coarsest, [1, 2, 1, 2, 1])
    features = g.add_linear(stages[2], neck.get_linear("1"))
    decoder = weights / "mask_decoder"
    fine = g.add_linear(
        stages[0], compose_layers(neck.get_linear("3"), decoder.get_linear("conv_s0"))
    )
    middle = g.add_linear(
        stages[1], compose_layers(neck.get_linear("2"), decoder.get_linear("conv_s1"))
    )
    features = g.add_sum(features, g.add_op("Reshape", coarsest, g.add_op("Shape", features)))
    return g.serialize_model({"fine": fine, "middle": middle, "features": features})


def _add_hiera_block(
    g: Graph, block: Weights, x: Value, window: Value | None, downsample: bool
) -> Value:
    normed = g.add_layer_norm(x, block.get_layer("layer_norm1"), 1e-6)
    if downsample:
        x = _add_max_pool(g, g.add_linear(normed, block.get_linear("proj")))
    qkv_weights, bias = block.get_linear("attn.qkv")
    width = len(bias) // 3
    tiles = (
        g.add_op("Unsqueeze", normed, [0])
        if window is None
        else _partition_windows(g, normed, window)
    )
    query, key, value = (
        g.add_linear(tiles, (part, offset), quantize=True)
        for part, offset in zip(np.split(qkv_weights, 3, axis=1), np.split(bias, 3), strict=True)
    )
    if downsample:
        query = _add_max_pool(g, query, batched=True)
    flat = [g.add_reshape(part, 0, -1, width) for part in (query, key, value)]
    attended = g.add_attention(flat[0], flat[1], flat[2], width // HEAD_CHANNEL_COUNT)
    attended = _merge_windows(
        g, g.add_op("Reshape", attended, g.add_op("Shape", query)), g.slice_shape(x, 0, 2)
    )
    x = g.add_sum(x, g.add_linear(attended, block.get_linear("attn.proj"), quantize=True))
    hidden = g.add_layer_norm(x, block.get_layer("layer_norm2"), 1e-6)
    hidden = g.add_linear(hidden, block.get_linear("mlp.proj_in"), "Gelu", quantize=True)
    return g.add_sum(x, g.add_linear(hidden, block.get_linear("mlp.proj_out"), quantize=True))


def _count_windows(g: Graph, map_shape: Value, window: Value) -> Value:
    return g.add_op("Div", g.add_sum(map_shape, g.add_op("Sub", window, [1, 1])), window)


def _partition_windows(g: Graph, x: Value, window: Value) -> Value:
    """Split a map into zero-padded windows: (tiles, rows, columns, channels)."""
    map_shape, channels = g.slice_shape(x, 0, 2), g.slice_shape(x, 2, 3)
    counts = _count_windows(g, map_shape, window)
    x = g.add_op(
        "Pad",
        x,
        g.concat_shape(0, 0, 0, g.add_op("Sub", g.add_op("Mul", counts, window), map_shape), 0),
    )
    split = g.add_op("Gather", g.concat_shape(counts, window), [0, 2, 1, 3])
    return g.add_reshape(
        g.add_transpose(g.add_reshape(x, split, -1), 0, 2, 1, 3, 4), -1, window, channels
    )


def _merge_windows(g: Graph, tiles: Value, map_shape: Value) -> Value:
    """Invert `_partition_windows`, and crop the map to `map_shape` (rows, columns)."""
    window = g.slice_shape(tiles, 1, 3)
    counts = _count_windows(g, map_shape, window)
    x = g.add_transpose(g.add_reshape(tiles, counts, window, -1), 0, 2, 1, 3, 4)
    return g.add_op(
        "Slice", g.add_reshape(x, g.add_op("Mul", counts, window), -1), [0, 0], map_shape
    )


def _add_max_pool(g: Graph, x: Value, batched: bool = False) -> Value:
    """Add 2x2 max pooling of a map, or with `batched` of a stack of maps."""
    for axis in int(batched), batched + 1:
        halves = (g.add_op("Slice", x, [start], [1 << 30], [axis], [2]) for start in (0, 1))
        x = g.add_op("Max", *halves)
    return x


def _convert_to_nchw(g: Graph, x: Value) -> Value:
    return g.add_op("Unsqueeze", g.add_transpose(x, 2, 0, 1), [0])


def _convert_from_nchw(g: Graph, x: Value) -> Value:
    return g.add_transpose(g.add_op("Squeeze", x, [0]), 1, 2, 0)


def build_memory_attention(g: Graph, weights: Weights) -> bytes:
    """Build memory attention, which conditions an image's tokens on other frames' memories."""
    x = g.add_input("tokens", 1, "count", 256)
    rotary = [g.add_input(name, "count", 128) for name in ("cos", "sin")]
    memory, memory_keys = (g.add_input(name, 1, "held", 64) for name in ("memory", "placed"))
    memory_rotary = [g.add_input(name, "held", 128) for name in ("memory_cos", "memory_sin")]

    def project_and_rotate(source: Value, layer: Layer, angles: list[Value]) -> Value:
        projected = g.add_linear(source, layer, quantize=source != memory_keys)
        return g.add_op("RotaryEmbedding", projected, [0], *angles, interleaved=1, domain=CONTRIB)

    def add_attention(
        layer: Weights, x: Value, keys: Value, values: Value, angles: list[Value]
    ) -> Value:
        matrix, bias = layer.get_linear("q_proj")
        query = project_and_rotate(x, (matrix / 16, bias / 16), rotary)
        key = project_and_rotate(keys, layer.get_linear("k_proj"), angles)
        attention = g.add_op(
            "Softmax", g.add_op("FusedMatMul", query, key, transB=1, domain=CONTRIB)
        )
        # With one head, projecting the values after attention takes a quarter of the width.
        output = compose_layers(layer.get_linear("v_proj"), layer.get_linear("o_proj"))
        return g.add_linear(
            g.add_op("MatMul", attention, values), output, quantize=values != memory
        )

    for index in range(4):
        layer = weights / f"memory_attention.layers.{index}"
        normed = g.add_layer_norm(x, layer.get_layer("layer_norm1"))
        x = g.add_sum(x, add_attention(layer / "self_attn", normed, normed, normed, rotary))
        normed = g.add_layer_norm(x, layer.get_layer("layer_norm2"))
        x = g.add_sum(
            x, add_attention(layer / "cross_attn_image", normed, memory_keys, memory, memory_rotary)
        )
        normed = g.add_layer_norm(x, layer.get_layer("layer_norm3"))
        hidden = g.add_linear(normed, layer.get_linear("linear1"), "Relu", quantize=True)
        x = g.add_sum(x, g.add_linear(hidden, layer.get_linear("linear2"), quantize=True))
    conditioned = g.add_layer_norm(x, weights.get_layer("memory_attention.layer_norm"))
    return g.serialize_model({"conditioned": conditioned})


def build_mask_decoder(g: Graph, weights: Weights) -> bytes:
    """Build the mask decoder: four candidate masks with predicted IoUs and pointers."""
    features, position = (
        g.add_input(name, "rows", "columns", 256) for name in ("features", "grid")
    )
    fine, middle = g.add_input("fine", "r4", "c4", 32), g.add_input("middle", "r2", "c2", 64)
    prompts = g.add_input("prompts", 1, "count", 256)
    decoder = weights / "mask_decoder"
    output_tokens = [
        decoder[f"{name}.weight"] for name in ("obj_score_token", "iou_token", "mask_tokens")
    ]
    tokens = embeddings = g.add_op("Concat", np.concatenate(output_tokens)[None], prompts, axis=1)
    image, position = (g.add_reshape(part, 1, -1, 256) for part in (features, position))

    def add_attention(layer: Weights, *sources: Value) -> Value:
        query, key, value = (
            g.add_linear(source, layer.get_linear(f"{part}_proj"))
            for part, source in zip("qkv", sources, strict=True)
        )
        return g.add_linear(g.add_attention(query, key, value, 8), layer.get_linear("o_proj"))

    def add_and_normalize(x: Value, residual: Value, norm: Layer) -> Value:
        return g.add_layer_norm(g.add_sum(x, residual), norm)

    def add_mlp(layers: Weights, x: Value, hidden: tuple[str, ...] = ("layers.0",)) -> Value:
        for name in "proj_in", *hidden:
            x = g.add_linear(x, layers.get_linear(name), "Relu")
        return g.add_linear(x, layers.get_linear("proj_out"))

    for index in range(2):
        layer = decoder / f"transformer.layers.{index}"
        queries = g.add_sum(tokens, embeddings) if index else tokens
        residual = add_attention(layer / "self_attn", queries, queries, tokens)
        tokens = g.add_sum(tokens, residual) if index else residual
        tokens = g.add_layer_norm(tokens, layer.get_layer("layer_norm1"))
        image_keys, queries = (g.add_sum(image, position), g.add_sum(tokens, embeddings))
        residual = add_attention(layer / "cross_attn_token_to_image", queries, image_keys, image)
        tokens = add_and_normalize(tokens, residual, layer.get_layer("layer_norm2"))
        tokens = add_and_normalize(
            tokens, add_mlp(layer / "mlp", tokens, ()), layer.get_layer("layer_norm3")
        )
        queries = g.add_sum(tokens, embeddings)
        residual = add_attention(layer / "cross_attn_image_to_token", image_keys, queries, tokens)
        image = add_and_normalize(image, residual, layer.get_layer("layer_norm4"))
    final_layer = decoder / "transformer.final_attn_token_to_image"
    residual = add_attention(final_layer, queries, g.add_sum(image, position), image)
    tokens = add_and_normalize(
        tokens, residual, decoder.get_layer("transformer.layer_norm_final_attn")
    )

    x = g.add_op("Reshape", image, g.add_op("Shape", features))
    x = g.add_layer_norm(
        _add_upsampling(g, x, decoder.get_layer("upscale_conv1"), middle),
        decoder.get_layer("upscale_layer_norm"),
        1e-6,
    )
    x = g.add_op(
        "Gelu", _add_upsampling(g, g.add_op("Gelu", x), decoder.get_layer("upscale_conv2"), fine)
    )

    def slice_tokens(first: int, count: int = 1) -> Value:
        return g.add_op("Slice", g.add_op("Squeeze", tokens, [0]), [first], [first + count])

    filters = [
        add_mlp(decoder / f"output_hypernetworks_mlps.{i}", slice_tokens(2 + i)) for i in range(4)
    ]
    stacked, pixels = g.add_op("Concat", *filters, axis=0), g.add_reshape(x, -1, 32)
    masks = g.add_op("Gemm", stacked, pixels, transB=1)
    masks = g.add_reshape(masks, 4, g.slice_shape(x, 0, 2))
    quality = g.add_op("Sigmoid", add_mlp(decoder / "iou_prediction_head", slice_tokens(1)))
    pointers = add_mlp(weights / "object_pointer_proj", slice_tokens(2, 4))
    presence = add_mlp(decoder / "pred_obj_score_head", slice_tokens(0))
    outputs = {"masks": masks, "quality": quality, "pointers": pointers, "presence": presence}
    return g.serialize_model(outputs)


def _add_upsampling(g: Graph, x: Value, layer: Layer, skip: Value) -> Value:
    """Add a 2x2 transposed convolution of `x` to `skip`, a map of twice the size."""
    kernel, bias = layer
    cells = g.add_linear(
        x, (kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1), np.tile(bias, 4))
    )
    cells = g.add_transpose(g.add_reshape(cells, 0, 0, 2, -1), 0, 2, 1, 3)
    return g.add_sum(g.add_op("Reshape", cells, g.add_op("Shape", skip)), skip)


def _add_downsampling(g: Graph, planes: Value, conv: Layer, norm: Layer) -> Value:
    """Add a stride-2 convolution, layer normalisation over channels and GELU, in NCHW."""
    kernel, bias = conv
    centred = kernel - kernel.mean(axis=0), bias - bias.mean()
    x = g.add_op("Conv", planes, *centred, strides=[2, 2], pads=[kernel.shape[2] % 2] * 4)
    deviation = g.add_op(
        "Sqrt", g.add_sum(g.add_op("ReduceMean", g.add_op("Mul", x, x), [1]), 1e-6)
    )
    x = g.add_op("Mul", g.add_op("Div", x, deviation), norm[0][:, None, None])
    return g.add_op("Gelu", g.add_sum(x, norm[1][:, None, None]))


def build_mask_prompt_encoder(g: Graph, weights: Weights) -> bytes:
    """Build the dense prompt encoder: mask logits at stride 4 to an offset of the features."""
    layers = weights / "prompt_encoder.mask_embed"
    x = g.add_op("Unsqueeze", g.add_input("logits", "rows", "columns"), [0, 1])
    for index in 1, 2:
        x = _add_downsampling(
            g, x, layers.get_layer(f"conv{index}"), layers.get_layer(f"layer_norm{index}")
        )
    offset = g.add_linear(_convert_from_nchw(g, x), layers.get_linear("conv3"))
    return g.serialize_model({"offset": offset})


def build_memory_encoder(g: Graph, weights: Weights) -> bytes:
    """Build the memory encoder: features and a full-size mask, 0 to 1, to memory tokens."""
    features = g.add_input("features", "rows", "columns", 256)
    x = g.add_op("Unsqueeze", g.add_input("mask", "height", "width"), [0, 1])
    x = g.add_op("Sub", g.add_op("Mul", x, 20.0), 10.0)
    encoder = weights / "memory_encoder"
    for index in range(4):
        layer = encoder / f"mask_downsampler.layers.{index}"
        x = _add_downsampling(g, x, layer.get_layer("conv"), layer.get_layer("layer_norm"))
    x = g.add_linear(_convert_from_nchw(g, x), encoder.get_linear("mask_downsampler.final_conv"))
    x = g.add_sum(x, g.add_linear(features, encoder.get_linear("feature_projection")))
    for index in range(2):
        layer = encoder / f"memory_fuser.layers.{index}"
        mixed = g.add_op(
            "Conv",
            _convert_to_nchw(g, x),
            *layer.get_layer("depthwise_conv"),
            group=256,
            pads=[3] * 4,
        )
        mixed = g.add_layer_norm(_convert_from_nchw(g, mixed), layer.get_layer("layer_norm"), 1e-6)
        mixed = g.add_linear(mixed, layer.get_linear("pointwise_conv1"), "Gelu", quantize=True)
        matrix, bias = layer.get_linear("pointwise_conv2")
        scaled = matrix * layer["scale"], bias * layer["scale"]
        x = g.add_sum(x, g.add_linear(mixed, scaled, quantize=True))
    return g.serialize_model({"memory": g.add_linear(x, encoder.get_linear("projection"))})


def build_saturation_probe(g: Graph, weights: Weights) -> bytes:
    """Build a sum of 64 inputs, which is too low where int8 products saturate (no VNNI)."""
    ones = np.ones((64, 64)), np.zeros(64)
    total = g.add_linear(g.add_input("numbers", 16, 64), ones, quantize=True)
    return g.serialize_model({"total": total})


# The keys are the stems of the built files.
GRAPH_BUILDERS: dict[str, Callable[[Graph, Weights], bytes]] = {
    "encoder": build_image_encoder,
    "recall": build_memory_attention,
    "decoder": build_mask_decoder,
    "hint": build_mask_prompt_encoder,
    "memorise": build_memory_encoder,
    "total": build_saturation_probe,
}


def extract_tables(weights: Weights) -> dict[str, Array]:
    """Return the float32 embeddings that are applied outside the graphs, by stored name."""
    backbone, prompts = weights / "vision_encoder.backbone", weights / "prompt_encoder"
    pointer_time = weights.get_linear("temporal_positional_encoding_projection_layer")
    named = {
        "background": backbone["pos_embed"][0].transpose(1, 2, 0),
        "window": backbone["pos_embed_window"][0].transpose(1, 2, 0),
        "frequencies": prompts["shared_embedding.positional_embedding"],
        "labels": prompts["point_embed.weight"],
        "no_point": prompts["not_a_point_embed.weight"],
        "no_mask": prompts["no_mask_embed.weight"][0],
        "no_memory": weights["no_memory_embedding"][0, 0],
        "ages": weights["memory_temporal_positional_encoding"][:, 0, 0],
        "pointer_time": pointer_time[0],
        "pointer_time_bias": pointer_time[1],
        "mask_kernel": weights["mask_downsample.weight"][0, 0],
        "mask_bias": weights["mask_downsample.bias"],
    }
    return {name: np.ascontiguousarray(array, np.float32) for name, array in named.items()}
