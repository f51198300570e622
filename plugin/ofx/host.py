"""The session's Host protocol, implemented on OpenFX properties, parameters and images."""

import math
from functools import cache, cached_property
from typing import Any

from cleanplate.engine.image.arrays import Image
from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.errors import CleanplateError
from cleanplate.plugin.controls import load_manifest
from cleanplate.plugin.ofx import images
from cleanplate.plugin.ofx.connection import Call
from cleanplate.plugin.ofx.protocol import MessageLevel, Opcode, ValueType
from cleanplate.plugin.session.host import FULL_SCALE, HostImage, InputFormat, RenderRequest, Scale
from cleanplate.plugin.session.state import index_controls, round_window, scale_window

Region = tuple[float, ...]  # canonical coordinates: left, bottom, right, top

VALUE_TYPES = dict.fromkeys(["bool", "choice", "int"], ValueType.INT) | {"float": ValueType.DOUBLE}
INFINITE_EXTENT = 1e8  # hosts give a generator the largest region and frame range that they can
RELIABLE_CONNECTION_HOSTS = "natron", "nuke", "flame"  # Resolve reports every clip as connected
# A render that the host does not label is a thumbnail if it is this narrow, at a scale that is
# smaller or more anisotropic than a viewer's or a proxy's.
MAX_THUMBNAIL_WIDTH_PIXELS, MAX_THUMBNAIL_SCALE, MAX_PROXY_ANISOTROPY = 320, 0.2, 0.02
MIN_PROXY_SCALE = 1 / 8


class OfxHost:
    """One node during one action. A frame number is the host's time plus the `offset` control."""

    def __init__(self, call: Call, node_name: str) -> None:
        self.call, self.node_name = call, node_name
        self.edit_count, self.downstream_check_id = call.edit_count, call.downstream_check_id

    @cached_property
    def frame(self) -> int:
        # A frame's second field is at half a frame after its first.
        field = self.call.get_string("action", "OfxImageEffectPropFieldToRender")
        rounding = 0 if field in ("OfxFieldLower", "OfxFieldUpper") else 0.5
        return math.floor(self._time + rounding) + self._frame_offset

    @cached_property
    def scale(self) -> Scale:
        x, y = self.call.get_numbers("action", "OfxImageEffectPropRenderScale", 2) or FULL_SCALE
        return x, y

    @cached_property
    def input_format(self) -> InputFormat:
        call = self.call
        frame_range = call.get_numbers("Source", "OfxImageEffectPropFrameRange", 2)
        access = call.get_numbers("host", "OfxImageEffectPropTemporalClipAccess", 1, ValueType.INT)
        if access == (0,) or (not frame_range and self.is_connected("Source")):
            raise CleanplateError(
                "this host gives a plug-in only the current frame, and Cleanplate needs the whole "
                "shot: run `cleanplate remove` on the clip's file, and use its output"
            )
        first, last = frame_range or (0, -1)
        first, last = math.ceil(_clamp_extent(first)), math.floor(_clamp_extent(last))
        if last < first or not self.is_connected("Source"):
            raise CleanplateError("there is no plate: connect one to Source")
        frames = range(first + self._frame_offset, last + self._frame_offset + 1)
        clips = filter(self.is_connected, _list_input_clips(self.node_name))
        return InputFormat(
            frames,
            self._find_display_window(frames[0]),
            self._pixel_aspect,
            self._get_colorspace(),
            call.get_string("Source", "OfxImageEffectPropPreMultiplication") == "OfxImageOpaque",
            {clip: self._get_channel_count(clip) for clip in clips},
        )

    @cached_property
    def application_name(self) -> str:
        """The host's identifier, in lower case."""
        return self.call.get_string("host", "OfxPropName").lower()

    @property
    def is_natron(self) -> bool:
        return "natron" in self.application_name

    @property
    def has_reliable_connections(self) -> bool:
        return any(name in self.application_name for name in RELIABLE_CONNECTION_HOSTS)

    def is_connected(self, clip: str) -> bool:
        return self.call.get_bool(clip, "OfxImageClipPropConnected")

    def get_control(self, name: str) -> Any:
        control = index_controls(self.node_name)[name]
        value = self.call.get_parameter(name, VALUE_TYPES.get(control.type, ValueType.STRING))
        if not (control.choices and isinstance(value, float)):
            return value
        if not 0 <= value < len(control.choices):
            raise CleanplateError(f"{name} is from a newer Cleanplate: choose it again")
        return control.choices[int(value)]

    def get_plate_window(self, frame: int) -> Window:
        region = self._get_region("Source", frame)
        if region is None or max(map(abs, region)) >= INFINITE_EXTENT:
            return self._project_window
        return self._convert_region(region, FULL_SCALE)

    def get_render_request(self) -> RenderRequest:
        call = self.call
        bounds = call.get_numbers("action", "OfxImageEffectPropRenderWindow", 4, ValueType.INT)
        has_overlay = not call.get_bool("host", "OfxImageEffectHostPropIsBackground")
        is_interactive = has_overlay and call.get_bool(
            "action", "OfxImageEffectPropInteractiveRenderStatus"
        )
        # In other hosts a draft can be a lasting setting, and no better render follows.
        is_draft = self.is_natron and call.get_bool(
            "action", "OfxImageEffectPropRenderQualityDraft"
        )
        return RenderRequest(
            images.convert_to_window(*bounds),
            is_interactive,
            self._is_thumbnail(is_interactive),
            is_draft=is_interactive and is_draft,
            may_be_viewer=has_overlay and "flame" in self.application_name,
            has_overlay=has_overlay,
        )

    def go_to_frame(self, frame: int) -> None:
        """Move the host's timeline, or name `frame` in a message if the host does not allow it."""
        if self.call.send_request(Opcode.GO_TO_TIME, frame - self._frame_offset).status:
            self.call.show_message(MessageLevel.INFO, f"Go to frame {frame}.")

    def fetch_image(
        self, clip: str, frame: int, window: Window, check_id: float, channel_count: int | None
    ) -> HostImage:
        clip_region = self._get_region(clip, frame)
        if clip_region:
            window &= self._convert_region(clip_region, self.scale)
        if window.is_empty:
            return HostImage(EMPTY_WINDOW, None, repr(clip_region))
        x_scale, y_scale = self.scale[0] / self._pixel_aspect, self.scale[1]
        left, bottom, right, top = images.convert_to_bounds(window)
        region = left / x_scale, bottom / y_scale, right / x_scale, top / y_scale
        time = frame - self._frame_offset
        image = images.read_image(self.call, clip, time, window, region, check_id, channel_count)
        if image is None:
            return HostImage(EMPTY_WINDOW, None, "", is_missing=clip_region is not None)
        # The region is hashed too, so that data that appears outside the canvas is a change.
        return image._replace(content_hash=f"{clip_region}{image.content_hash}")

    def write_output(self, image: Image, data_window: Window, window: Window) -> None:
        images.write_image(self.call, self._time, image, data_window, window)

    def report_progress(self, fraction: float) -> None:
        self.call.progress = fraction

    def report_warning(self, text: str) -> None:
        self.call.show_message(MessageLevel.WARNING, text)

    def is_cancelled(self) -> bool:
        return self.call.is_cancelled

    @cached_property
    def _time(self) -> float:
        return (self.call.get_numbers("action", "OfxPropTime") or (0,))[0]

    @cached_property
    def _frame_offset(self) -> int:
        return int(self.get_control("offset") or 0)

    @cached_property
    def _pixel_aspect(self) -> float:
        return (self.call.get_numbers("Source", "OfxImagePropPixelAspectRatio") or (1,))[0] or 1

    @cached_property
    def _project_window(self) -> Window:
        x, y = self.call.get_numbers("effect", "OfxImageEffectPropProjectOffset", 2) or (0, 0)
        size = self.call.get_numbers("effect", "OfxImageEffectPropProjectSize", 2) or (0, 0)
        return self._convert_region((x, y, x + size[0], y + size[1]), FULL_SCALE)

    def _get_region(self, clip: str, frame: int) -> Region | None:
        """Return a clip's region of definition, or None if the host reports an error."""
        reply = self.call.send_request(Opcode.GET_REGION, frame - self._frame_offset, payload=clip)
        return None if reply.status else reply.numbers[:4]

    def _convert_region(self, region: Region, scale: Scale) -> Window:
        """Return the pixels at `scale` that cover a canonical `region`."""
        x_scale, y_scale = scale[0] / self._pixel_aspect, scale[1]
        left, bottom, right, top = map(_clamp_extent, region)
        return round_window(left * x_scale, -top * y_scale, right * x_scale, -bottom * y_scale)

    def _find_display_window(self, first_frame: int) -> Window:
        """Return Natron's clip format, else the project (for overscan or a crop) or the plate."""
        bounds = self.call.get_numbers("Source", "OfxImageClipPropFormat", 4, ValueType.INT)
        if bounds and not (clip_format := images.convert_to_window(*bounds)).is_empty:
            return clip_format
        plate, project = self.get_plate_window(first_frame), self._project_window
        is_offset = images.convert_to_bounds(plate)[:2] != images.convert_to_bounds(project)[:2]
        is_overscan_or_crop = is_offset and plate.shape != project.shape
        return project if is_overscan_or_crop and not (plate & project).is_empty else plate

    def _get_channel_count(self, clip: str) -> int:
        components = self.call.get_string(clip, "OfxImageEffectPropComponents")
        return images.CHANNEL_COUNTS.get(components.removeprefix("OfxImageComponent"), 4)

    def _get_colorspace(self) -> str:
        """Return Source's colour space, or "" for a raw one, which implies no transform."""
        name = self.call.get_string("Source", "OfxImageClipPropColourspace")
        if (clip := name.removeprefix("OfxColourspace_")) != name:  # a reference to another clip
            name = self.call.get_string(clip, "OfxImageClipPropColourspace")
        return "" if name.lower().startswith(("raw", "ofx_raw", "ofxcolourspace_")) else name

    def _is_thumbnail(self, is_interactive: bool) -> bool:
        if self.call.get_string("action", "OfxImageEffectPropThumbnailRender") == "true":
            return True
        if self.call.get_bool("Source", "kOfxImageClipPropThumbnail"):  # Resolve's extension
            return True
        x_scale, y_scale = self.scale
        if x_scale == y_scale == MIN_PROXY_SCALE and not is_interactive:
            return False
        is_anisotropic = abs(x_scale / y_scale - 1) > MAX_PROXY_ANISOTROPY
        width = scale_window(self.input_format.display_window, self.scale).width
        is_small = min(self.scale) < MAX_THUMBNAIL_SCALE
        return (is_small or is_anisotropic) and width <= MAX_THUMBNAIL_WIDTH_PIXELS


def _clamp_extent(value: float) -> float:
    return max(-INFINITE_EXTENT, min(value, INFINITE_EXTENT))


@cache
def _list_input_clips(node_name: str) -> list[str]:
    return [clip["name"] for clip in load_manifest()["nodes"][node_name]["inputs"]]
