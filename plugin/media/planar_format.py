"""Convert between a movie's stored planes and the unclamped RGB that the engine reads."""

from dataclasses import dataclass, replace

import av
import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float
from cleanplate.engine.image.window import Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin.media.pixels import convert_channel_count, find_changed_pixels

BT709, BT601 = 1, 6  # ITU-T H.273's codes for matrix coefficients
VIDEO_RANGE, FULL_RANGE = 1, 2  # FFmpeg's AVColorRange
# The weights of red and blue in luma, by matrix code.
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.3, 0.11), 5: (0.299, 0.114), 6: (0.299, 0.114)}
LUMA_WEIGHTS |= {7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
CHROMA_STEPS = {"444": (1, 1), "422": (2, 1), "420": (2, 2), "411": (4, 1), "440": (1, 2)}

Planes = list[Image]  # integer codes, (rows, columns) each, in FFmpeg's order: YUVA or GBRA


def guess_matrix(width: int, height: int, is_legacy: bool = False) -> int:
    """Return the matrix code that players assume for an untagged movie of this stored size."""
    is_hd = min(width, height) >= 720 if is_legacy else width >= 1280 or height > 576
    return BT709 if is_hd else BT601


@dataclass(frozen=True)
class PlanarFormat:
    """A planar pixel format, with the range and matrix that give its codes their meaning."""

    family: str  # "yuv", "gbr" or "gray"
    bit_depth: int
    has_alpha: bool = False
    subsampling: str = "444"
    is_full_range: bool = True
    matrix: int = BT709

    @staticmethod
    def from_frame(frame: av.VideoFrame, is_legacy: bool = False) -> "PlanarFormat":
        """Return the format that holds a decoded `frame` losslessly. See Source.is_legacy."""
        stored = frame.format
        stored_bits = max(component.bits for component in stored.components)
        if stored_bits > 16:
            raise CleanplateError(f"a movie of {stored.name} pixels is not read: export it as EXR")
        bit_depth = next(depth for depth in (8, 10, 12, 16) if depth >= stored_bits)
        channel_count = len(stored.components)
        if stored.has_palette:
            is_translucent = frame.to_ndarray(format="rgba")[..., 3].min() < 255
            return PlanarFormat("gbr", bit_depth, bool(is_translucent) and not is_legacy)
        if stored.is_rgb or channel_count == 2:
            return PlanarFormat("gbr", bit_depth, has_alpha=channel_count in (2, 4))
        if channel_count == 1:
            return PlanarFormat("gray", bit_depth, is_full_range=frame.color_range != VIDEO_RANGE)
        is_full_range = frame.color_range == FULL_RANGE or "yuvj" in stored.name
        steps = 64 // stored.chroma_width(64), 64 // stored.chroma_height(64)
        subsampling = next((name for name in CHROMA_STEPS if CHROMA_STEPS[name] == steps), "444")
        matrix = frame.colorspace
        if matrix not in LUMA_WEIGHTS:
            matrix = guess_matrix(frame.width, frame.height, is_legacy)
        has_alpha = channel_count == 4
        return PlanarFormat("yuv", bit_depth, has_alpha, subsampling, is_full_range, matrix)

    @property
    def name(self) -> str:
        """FFmpeg's name for the pixel format."""
        depth = f"{self.bit_depth}le" * (self.bit_depth > 8)
        if self.family == "gray":
            return f"gray{depth}"
        subsampling = self.subsampling * (self.family == "yuv")
        return f"{self.family}{'a' * self.has_alpha}{subsampling}p{depth}"

    @property
    def is_exact(self) -> bool:
        """Whether `decode_planes` returns the stored codes themselves."""
        return self.family != "yuv" and self.is_full_range and self.bit_depth in (8, 16)

    @property
    def channel_count(self) -> int:
        return (1 if self.family == "gray" else 3) + self.has_alpha

    @property
    def dtype(self) -> np.dtype[np.unsignedinteger]:
        return np.dtype("u1" if self.bit_depth == 8 else "<u2")

    def get_step(self, plane_index: int) -> tuple[int, int]:
        """Return the pixels per sample of a plane, in x and y."""
        return CHROMA_STEPS[self.subsampling] if plane_index in (1, 2) else (1, 1)

    def get_plane_shape(self, plane_index: int, width: int, height: int) -> tuple[int, int]:
        """Return the (rows, columns) of a plane, for a frame of `width` by `height` pixels."""
        step_x, step_y = self.get_step(plane_index)
        return -(-height // step_y), -(-width // step_x)

    def get_code_range(self, plane_index: int) -> tuple[int, int]:
        """Return the code for the value 0 in a plane, and the number of codes from 0 to 1."""
        scale, is_chroma = 2 ** (self.bit_depth - 8), self.family == "yuv" and plane_index in (1, 2)
        if self.is_full_range or plane_index == 3:
            return 128 * scale * is_chroma, 2**self.bit_depth - 1
        return (128 * scale, 224 * scale) if is_chroma else (16 * scale, 219 * scale)

    def derive_yuv(self, subsampling: str, bit_depth: int) -> "PlanarFormat":
        """Return a YUV format without alpha, with this format's matrix and range if it is YUV."""
        base = self if self.family == "yuv" else PlanarFormat("yuv", 8, is_full_range=False)
        return replace(base, bit_depth=bit_depth, has_alpha=False, subsampling=subsampling)

    def extract_planes(self, frame: av.VideoFrame) -> Planes:
        """Return views of the planes of `frame`, or of a converted copy if its format differs."""
        if frame.format.name.replace("yuvj", "yuv") != self.name:
            if frame.format.has_palette:
                frame = frame.reformat(format="rgba" if self.has_alpha else "rgb24")
            frame = frame.reformat(format=self.name)
        sample_bytes = self.dtype.itemsize
        return [
            np.ndarray(
                (plane.height, plane.width),
                self.dtype,
                memoryview(plane),
                strides=(plane.line_size, sample_bytes),
            )
            for plane in frame.planes
        ]

    def create_frame(self, planes: Planes) -> av.VideoFrame:
        """Return a frame that holds a copy of `planes`."""
        height, width = planes[0].shape
        frame = av.VideoFrame(width, height, self.name)
        for target, plane in zip(self.extract_planes(frame), planes, strict=True):
            target[:] = plane
        return frame

    def decode_planes(self, planes: Planes) -> Image:
        """Return (height, width, channels): the codes if `is_exact`, else unclamped float32.

        Chroma is upsampled by repetition, so that a patched sample affects only its own pixels.
        """
        height, width = planes[0].shape
        if self.family == "gbr":
            planes = [planes[2], planes[0], planes[1], *planes[3:]]
        if self.is_exact:
            return np.dstack(planes)
        # Separate sums and products, unlike a fused transform, give the same bits on every machine.
        values: list[Image] = []
        for index, plane in enumerate(planes):
            zero_code, span = self.get_code_range(index)
            values.append(np.subtract(plane, zero_code, dtype=np.float32))
            values[-1] /= np.float32(span)
        if self.family != "yuv":
            return np.asarray(cv2.merge(values)).reshape(height, width, -1)
        (luma, blue, red, *alpha), (kr, kb) = values, LUMA_WEIGHTS[self.matrix]
        red, blue = red * np.float32(2 - 2 * kr), blue * np.float32(2 - 2 * kb)
        green = red * np.float32(-kr / (1 - kr - kb)) + blue * np.float32(-kb / (1 - kr - kb))
        chroma = cv2.merge([red, green, blue, *(np.zeros_like(red) for _ in alpha)])
        if (step := self.get_step(1)) != (1, 1):
            chroma = cv2.resize(chroma, None, None, *step, cv2.INTER_NEAREST)
        image: Image = cv2.merge([luma, luma, luma, *alpha])
        image += chroma[:height, :width]
        return image

    def encode_image(self, image: Image) -> Planes:
        """Return the codes nearest to `image` (height, width, 1 to 4), with chroma averaged."""
        image = np.nan_to_num(convert_to_float(convert_channel_count(image, self.channel_count)))
        values = [image[..., index] for index in range(self.channel_count)]
        if self.family == "gbr":
            values[:3] = values[1], values[2], values[0]
        if self.family == "yuv":
            (red, green, blue), (kr, kb) = values[:3], LUMA_WEIGHTS[self.matrix]
            luma = kr * red + (1 - kr - kb) * green + kb * blue
            values[:3] = luma, (blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)
        planes = []
        for index, channel in enumerate(values):
            zero_code, span = self.get_code_range(index)
            codes = np.rint(self._subsample_channel(channel, index) * span + zero_code)
            planes.append(np.clip(codes, 0, 2**self.bit_depth - 1).astype(self.dtype))
        return planes

    def patch_planes(self, planes: Planes, before: Image, after: Image) -> Planes:
        """Return `planes` with new samples only where `after` differs from `before`."""
        changed, (step_x, step_y) = find_changed_pixels(before, after), self.get_step(1)
        x, y, width, height = Window.from_mask(changed)
        if not width:
            return planes
        left, top = x - x % step_x, y - y % step_y
        right, bottom = -(-(x + width) // step_x) * step_x, -(-(y + height) // step_y) * step_y
        region = np.s_[top:bottom, left:right]
        planes = [plane.copy() for plane in planes]
        for index, codes in enumerate(self.encode_image(after[region])):
            (step_x, step_y), (rows, columns) = self.get_step(index), codes.shape
            target = planes[index][top // step_y :, left // step_x :][:rows, :columns]
            coverage = self._subsample_channel(changed[region].astype("f"), index)
            np.copyto(target, codes, where=coverage > 0)
        return planes

    def _subsample_channel(self, channel: Image, plane_index: int) -> Image:
        """Return the mean of `channel` (height, width) over the pixels of each sample."""
        step_x, step_y = self.get_step(plane_index)
        if step_x == step_y == 1:
            return channel
        padding = (0, -channel.shape[0] % step_y), (0, -channel.shape[1] % step_x)
        padded = np.pad(channel, padding, mode="edge")
        phases = [padded[y::step_y, x::step_x] for y in range(step_y) for x in range(step_x)]
        return np.asarray(sum(phases) / np.float32(len(phases)))
