"""The largest job that Cleanplate accepts. Anything larger is refused before a pixel is read."""

from cleanplate.errors import CleanplateError

MAX_SIDE_PIXELS = 20_000  # with overscan; the largest cameras record 18K
MAX_PIXEL_COUNT = 250_000_000
MAX_FRAME_COUNT = 100_000  # over an hour at 24 frames a second
MAX_OBJECT_COUNT = 100
MAX_PROMPT_COUNT = 10_000
MAX_POINT_COUNT = 1_000_000  # in all strokes together


def check_size(width: int, height: int, image_name: str) -> None:
    """Refuse an image of `width` by `height` pixels that is over the limits."""
    if max(width, height) > MAX_SIDE_PIXELS or width * height > MAX_PIXEL_COUNT:
        raise CleanplateError(
            f"{image_name} is {width}x{height}, over the limit of {MAX_SIDE_PIXELS} pixels a side "
            f"and {MAX_PIXEL_COUNT // 10**6} megapixels: crop it round the object"
        )


def check_length(frame_count: int) -> None:
    """Refuse a shot of more than MAX_FRAME_COUNT frames."""
    if frame_count > MAX_FRAME_COUNT:
        raise CleanplateError(
            f"the shot has {frame_count} frames, over the limit of {MAX_FRAME_COUNT}: "
            "give a shorter range"
        )


def check_prompts(object_count: int, prompt_count: int, point_count: int) -> None:
    """Refuse more objects, prompts or stroke points than the limits allow."""
    for name, count, limit in (
        ("objects", object_count, MAX_OBJECT_COUNT),
        ("strokes, boxes and keys", prompt_count, MAX_PROMPT_COUNT),
        ("points in the strokes", point_count, MAX_POINT_COUNT),
    ):
        if count > limit:
            raise CleanplateError(f"there are {count} {name}, over the limit of {limit}: use fewer")
