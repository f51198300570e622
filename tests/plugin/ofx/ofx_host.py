"""An OpenFX host for the tests. It drives a built bundle through the C interface alone."""

import copy
import ctypes as c
import math
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import ofx_abi as abi
from ofx_abi import DEFAULT, FAILED, NO, OK, UNKNOWN, PropertySet

DEPTHS = {"uint8": "Byte", "uint16": "Short", "float16": "Half", "float32": "Float"}
COMPONENTS = {1: "Alpha", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Quirks:
    name: str = "org.cleanplate.TestHost"
    first_time: int = 1001  # the time of the first frame
    origin: tuple = (0, 0)  # of the plate's bottom left pixel
    pixel_aspect: float = 1.0
    negative_row_bytes: bool = False
    row_padding: int = 0
    tiles: bool = False  # it renders tiles although the plug-in does not support them
    ignores_regions: bool = False  # it returns full images
    sequence_per_frame: bool = False
    masks_fail: bool = False
    phantom_clips: bool = False  # unconnected clips are reported as connected
    filter_context: bool = False
    persistent_messages: str = "works"  # or "missing", "null", "refused", "blocks"
    tcl: bool = False
    clamps_numbers: bool = False  # a number with no ranges is clamped to -1 to 1
    garbage_on_buttons: bool = False
    draw_suite: bool = True
    background: bool = False
    premultiplication: str = ""  # the state that it reports for Source
    colorspace: str = ""  # of Source
    interlaced: bool = False  # it renders by field, the second at half a frame
    shares_images: bool = False  # it returns its own frames, not copies
    merges_undo_steps: bool = False  # of consecutive edits of one kind to one parameter
    queues_edits: bool = False  # during a render, only paramGetValue sees an edit
    only_current_frame: bool = False  # its clips have no frame range
    timeline_suite: bool = True


NATRON_QUIRKS = {
    "name": "fr.inria.Natron",
    "merges_undo_steps": True,
    "queues_edits": True,
    "sequence_per_frame": True,
}
KEY_SYMBOLS = {"Esc": 0xFF1B, "Shift": 0xFFE1, "Ctrl": 0xFFE3, "[": 0x5B, "]": 0x5D}


class ActionFailedError(Exception):
    """An action failed. The text is the messages that the host received."""


class Footage:
    """An input: frames with their top row first, each at an offset from the plate's bottom left."""

    def __init__(self, frames, offsets=None):
        self.frames = [None if frame is None else np.atleast_3d(frame) for frame in frames]
        self.offsets = offsets or [(0, 0)] * len(frames)
        self.fetch_log = []  # the index of each frame, and its number of pixels
        self.before_fetch = lambda: None
        self.unstated_frame_count = 0  # final frames that the clip's frame range leaves out


class Host(abi.Properties):
    def __init__(self, bundle, quirks=Quirks()):
        self.quirks, self.errors, self.nodes, self.images = quirks, [], [], set()
        self.project = None  # its size in pixels; the first plate's unless a test sets it
        self._thread = threading.local()
        self._properties = PropertySet(
            OfxPropName=quirks.name, OfxImageEffectHostPropIsBackground=int(quirks.background)
        )
        missing = ["setPersistentMessage"] * (quirks.persistent_messages == "null")
        self._suites = {
            k: abi.build_suite(self, v, self.errors, missing) for k, v in abi.SUITES.items()
        }
        if quirks.persistent_messages == "missing":
            del self._suites["OfxMessageSuite", 2]
        if not quirks.draw_suite:
            del self._suites["OfxDrawSuite", 1]
        if not quirks.timeline_suite:
            del self._suites["OfxTimeLineSuite", 1]
        self._struct = abi.HostStruct(self._properties.handle, abi.FetchSuite(self._fetch_suite))
        [binary] = Path(bundle).glob("Contents/*/*.ofx")
        library = c.CDLL(str(binary))
        library.OfxGetPlugin.restype = c.POINTER(abi.PluginStruct)
        self.plugins = {}
        for index in range(library.OfxGetNumberOfPlugins()):
            plugin = library.OfxGetPlugin(index).contents
            plugin.setHost(self._struct)
            assert plugin.mainEntry(b"OfxActionLoad", None, None, None) == OK
            self.plugins[plugin.pluginIdentifier.decode()] = plugin

    def _fetch_suite(self, _, name, version):
        suite = self._suites.get((name.decode(), version))
        return c.addressof(suite) if suite else None

    def add_node(self, kind, inputs=None, **values):
        node = Node(self, self.plugins[f"org.cleanplate.{kind}"])
        for name, source in (inputs or {}).items():
            node.connect_input(name, source)
        node.set_values(**values)
        return node

    def restore_node(self, kind, inputs, values):
        """Create a node that has raw parameter `values` from the start, as from a saved script."""
        node = Node(self, self.plugins[f"org.cleanplate.{kind}"], values)
        for name, source in inputs.items():
            node.connect_input(name, source)
        return node

    def close(self):
        while self.nodes:
            self.nodes[-1].destroy_instance()
        assert not self.errors, self.errors[0]
        assert not self.images, "an image was never released"

    @property
    def action(self):
        """The innermost action on this thread: its name and its arguments."""
        return getattr(self._thread, "action", ("", None))

    @contextmanager
    def enter_action(self, name, arguments):
        outer, self._thread.action = self.action, (name, arguments)
        try:
            yield
        finally:
            self._thread.action = outer

    def create_image(self, pixels, left, bottom):
        """Return an image that holds a copy of the pixels, and a view of them in it."""
        height, width, channels = pixels.shape
        bottom_up = pixels[::-1]
        if not self.quirks.shares_images:
            memory = np.zeros((height, width + self.quirks.row_padding, channels), pixels.dtype)
            bottom_up = (memory[::-1] if self.quirks.negative_row_bytes else memory)[:, :width]
            bottom_up[:] = pixels[::-1]
        image = PropertySet(
            OfxImagePropData=bottom_up.ctypes.data,
            OfxImagePropRowBytes=bottom_up.strides[0],
            OfxImagePropBounds=[left, bottom, left + width, bottom + height],
            OfxImageEffectPropPixelDepth=f"OfxBitDepth{DEPTHS[pixels.dtype.name]}",
            OfxImageEffectPropComponents=f"OfxImageComponent{COMPONENTS[channels]}",
            OfxImagePropUniqueIdentifier="ffffffffffffffff",
        )
        image.pixels = bottom_up[::-1]
        return image

    def convert_to_pixels(self, region, scale):
        x_scale = scale[0] / self.quirks.pixel_aspect
        sides = [round(v * k, 4) for v, k in zip(region, [x_scale, scale[1]] * 2, strict=True)]
        return [*map(math.floor, sides[:2]), *map(math.ceil, sides[2:])]

    # The suites, under the names that the specification gives their functions. OpenFX
    # dictates `abort`, `message` and `draw` too.

    def getPropertySet(self, effect, out):
        out[0] = effect

    getParamSet = interactGetPropertySet = getPropertySet

    def clipDefine(self, effect, name, out):
        clip = PropertySet.by_handle[effect].clips[name.decode()] = Clip(
            PropertySet.by_handle[effect], name.decode()
        )
        out[0] = clip.handle

    def clipGetHandle(self, effect, name, out, properties):
        clip = PropertySet.by_handle[effect].clips.get(name.decode())
        out[0] = properties[0] = clip and clip.handle
        return OK if clip else UNKNOWN

    def clipGetRegionOfDefinition(self, handle, time, out):
        for index, side in enumerate(PropertySet.by_handle[handle].get_region(time)):
            out[index] = side

    def clipGetImage(self, handle, time, region, out):
        name, arguments = self.action
        assert name.endswith(("ActionRender", "InstanceChanged")), f"a fetch during {name}"
        image = PropertySet.by_handle[handle].fetch_image(
            time, region[:4] if region else None, arguments
        )
        if image is None:
            return FAILED
        if self.quirks.garbage_on_buttons and name.endswith("InstanceChanged"):
            image.pixels[:] = np.random.default_rng(image.handle).random(image.pixels.shape)
        self.images.add(image)
        out[0] = image.handle
        return OK

    def clipReleaseImage(self, handle):
        self.images.remove(PropertySet.by_handle[handle])
        PropertySet.by_handle[handle].release_handle()

    def abort(self, effect):
        PropertySet.by_handle[effect].on_poll()
        return int(PropertySet.by_handle[effect].is_aborted)

    def paramDefine(self, effect, kind, name, out):
        assert name.decode() not in PropertySet.by_handle[effect].parameters
        parameter = PropertySet.by_handle[effect].parameters[name.decode()] = PropertySet()
        parameter.node, parameter.name = PropertySet.by_handle[effect], name.decode()
        parameter.kind = kind.decode().removeprefix("OfxParamType")
        parameter.set_properties(OfxParamPropType=kind)
        out[0] = parameter.handle

    def paramGetHandle(self, effect, name, out, properties):
        parameter = PropertySet.by_handle[effect].parameters.get(name.decode())
        out[0] = properties[0] = parameter and parameter.handle
        return OK if parameter else UNKNOWN

    def paramGetValue(self, handle, out):
        name = self.action[0]
        assert name.endswith("InstanceChanged") or "Interact" in name, f"paramGetValue in {name}"
        self._read_parameter(handle, PropertySet.by_handle[handle].node.values, out)

    def paramGetValueAtTime(self, handle, time, out):
        node = PropertySet.by_handle[handle].node
        self._read_parameter(handle, node.render_values or node.values, out)

    def _read_parameter(self, handle, values, out):
        parameter = PropertySet.by_handle[handle]
        value = values[parameter.name]
        if parameter.kind == "String":
            value = re.sub(r"\[[^\]]*\]|[\[\]]|\$\w*", "", value) if self.quirks.tcl else value
            value = self._thread.text = value.encode()  # it lasts until this thread's next call
        kind = {"String": abi.S, "Double": abi.D}.get(parameter.kind, abi.I)
        c.cast(out, c.POINTER(kind))[0] = value

    def paramSetValue(self, handle, text, number):
        action, parameter = self.action[0], PropertySet.by_handle[handle]
        node, name = parameter.node, parameter.name
        assert re.search("CreateInstance|InstanceChanged|Interact", action), f"a set in {action}"
        assert "Draw" not in action or "Natron" in self.quirks.name, "a set in a draw"
        can_undo = parameter["OfxParamPropCanUndo"] != 0
        can_undo &= bool(parameter["OfxParamPropEvaluateOnChange"])
        if can_undo and (node.undo_block or "Interact" in action):
            node.record_undo_step(name)
        assert parameter.kind in ("String", "Double")
        node.values[name] = c.string_at(text).decode() if parameter.kind == "String" else number
        node.notify_change(name, reason="OfxChangePluginEdited")

    def paramEditBegin(self, effect, _):
        PropertySet.by_handle[effect].undo_block = "empty"

    def paramEditEnd(self, effect):
        PropertySet.by_handle[effect].undo_block = None

    def gotoTime(self, effect, time):
        PropertySet.by_handle[effect].time = time

    def message(self, effect, kind, _, text_format):
        message = kind.decode().removeprefix("OfxMessage"), text_format.decode() % ()
        PropertySet.by_handle[effect].messages.append(message)

    def setPersistentMessage(self, effect, *arguments):
        if self.quirks.persistent_messages == "refused":
            return FAILED
        PropertySet.by_handle[effect].has_persistent_message = True
        return self.message(effect, *arguments)

    def clearPersistentMessage(self, effect):
        assert self.quirks.persistent_messages != "null", "this pointer is invalid in such a host"
        PropertySet.by_handle[effect].has_persistent_message = False

    def progressStart(self, effect, _):
        PropertySet.by_handle[effect].progress_bar_count += 1

    def progressUpdate(self, effect, fraction):
        node = PropertySet.by_handle[effect]
        assert node.progress_bar_count == 1 and 0 <= fraction <= 1
        node.progress.append(fraction)
        return NO if node.on_progress() else OK

    def progressEnd(self, effect):
        PropertySet.by_handle[effect].progress_bar_count -= 1

    def interactRedraw(self, interact):
        PropertySet.by_handle[interact].redraw_count += 1

    def setColour(self, context, colour):
        PropertySet.by_handle[context].colour = tuple(round(value, 2) for value in colour[:3])

    def setLineWidth(self, context, width):
        pass

    def draw(self, context, primitive, points, count):
        context = PropertySet.by_handle[context]
        shapes = {0: context.segments, 1: context.lines}[primitive]
        shapes.append((context.colour, np.reshape(points[: 2 * count], (-1, 2))))


class Clip(PropertySet):
    def __init__(self, node, name):
        super().__init__()
        self.node, self.name, self.source = node, name, None

    @property
    def footage(self):
        """The footage at the top of the graph."""
        source = self.source
        return source.clips["Source"].footage if isinstance(source, Node) else source

    def refresh_properties(self):
        quirks, footage = self.node.host.quirks, self.footage
        self.set_properties(
            OfxImageClipPropConnected=int(bool(self.source or quirks.phantom_clips))
        )
        if footage:
            shape = next(frame for frame in footage.frames if frame is not None).shape
            kind = "RGBA" if isinstance(self.source, Node) else COMPONENTS[shape[2]]
            first = quirks.first_time
            last = first + len(footage.frames) - 1 - footage.unstated_frame_count
            self.set_properties(
                OfxImageEffectPropFrameRange=[float(first), float(last)],
                OfxImagePropPixelAspectRatio=quirks.pixel_aspect,
                OfxImageEffectPropComponents=f"OfxImageComponent{kind}",
                OfxImageEffectPropPreMultiplication=quirks.premultiplication,
                OfxImageClipPropColourspace=quirks.colorspace,
            )
            if quirks.only_current_frame:
                del self.properties["OfxImageEffectPropFrameRange"]

    def _get_index(self, time):
        """Hosts hold the end frames. Retimed footage has frames beyond the range that it states."""
        index = math.floor(time) - self.node.host.quirks.first_time
        return min(max(index, 0), len(self.footage.frames) - 1)

    def get_region(self, time):
        quirks, footage = self.node.host.quirks, self.footage
        if footage is None:
            phantom = quirks.phantom_clips and self.name != "Source"
            return self.node.clips["Source"].get_region(time) if phantom else [0] * 4
        frame, offset = (
            footage.frames[self._get_index(time)],
            footage.offsets[self._get_index(time)],
        )
        if frame is None:
            return [0] * 4
        x, y = np.add(quirks.origin, offset)
        return [
            x * quirks.pixel_aspect,
            y,
            (x + frame.shape[1]) * quirks.pixel_aspect,
            y + frame.shape[0],
        ]

    def fetch_image(self, time, region, arguments):
        host, scale = self.node.host, arguments["OfxImageEffectPropRenderScale"]
        if self.name == "Output":
            return arguments.output
        if self.source is None or (host.quirks.masks_fail and self["OfxImageClipPropIsMask"]):
            return None
        left, bottom, right, top = clip_bounds = host.convert_to_pixels(
            self.get_region(time), scale
        )
        if isinstance(self.source, Node):
            viewer = arguments["OfxImageEffectPropInteractiveRenderStatus"] != 0
            try:
                pixels = self.source.render_frame(time, scale, viewer)
            except ActionFailedError:
                return None
        else:
            self.source.before_fetch()
            pixels = self.source.frames[self._get_index(time)]
            if pixels is None:
                return None
            pixels = resize_image(pixels, right - left, top - bottom)
        extraction = self["OfxImageClipPropFieldExtraction"] or "OfxFieldDoubled"
        if host.quirks.interlaced and extraction != "OfxFieldBoth":
            pixels = pixels[::2].repeat(2, axis=0)
        if region and not host.quirks.ignores_regions:
            requested = host.convert_to_pixels(region, scale)
            left, bottom = max(left, requested[0]), max(bottom, requested[1])
            right, top = min(right, requested[2]), min(top, requested[3])
            pixels = pixels[
                clip_bounds[3] - top : clip_bounds[3] - bottom,
                left - clip_bounds[0] : right - clip_bounds[0],
            ]
        if isinstance(self.source, Footage):
            self.source.fetch_log.append((self._get_index(time), pixels.shape[0] * pixels.shape[1]))
        return host.create_image(pixels, left, bottom)


def resize_image(pixels, width, height):
    if pixels.shape[:2] == (height, width):
        return pixels
    resized = cv2.resize(pixels.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(resized).astype(pixels.dtype)


def list_worker_pids():
    """Return the ids of this process's children that are workers, or are zombies."""
    pids = []
    for task in Path("/proc/self/task").iterdir():
        try:
            children = (task / "children").read_text().split()
            commands = {int(p): Path(f"/proc/{p}/cmdline").read_bytes() for p in children}
        except OSError:
            continue
        pids += [p for p, text in commands.items() if not text or b"cleanplate.plugin.ofx" in text]
    return pids


class Node(PropertySet):
    def __init__(self, host, plugin, values=None):
        super().__init__(OfxPropInstanceData=None)
        self.host, self._entry = host, plugin.mainEntry
        self.clips, self.parameters, self.values, self.undo_stack = {}, {}, {}, []
        self.on_poll = lambda: None  # called whenever a render asks whether it is aborted
        self.render_values = None  # those that paramGetValueAtTime gives while edits are queued
        self.undo_block, self._last_undo_step = None, None
        self.messages, self.has_persistent_message, self.is_aborted = [], False, False
        self.progress_bar_count, self.progress, self.on_progress = 0, [], lambda: False
        self.time, self._viewer = host.quirks.first_time, None
        initial_pids = list_worker_pids()
        assert self.call_action("OfxActionDescribe") == OK
        context = f"OfxImageEffectContext{'Filter' if host.quirks.filter_context else 'General'}"
        status = self.call_action(
            "OfxImageEffectActionDescribeInContext", OfxImageEffectPropContext=context
        )
        assert status == OK
        self.values = {name: p["OfxParamPropDefault"] for name, p in self.parameters.items()}
        self.values |= values or {}
        assert self.call_action("OfxActionCreateInstance") == OK
        for clip in self.clips.values():
            clip.refresh_properties()
        self.get_clip_preferences()
        assert set(list_worker_pids()) <= set(initial_pids), (
            "a process was started while a node was created"
        )
        host.nodes.append(self)

    def call_action(self, action, out=None, entry=None, handle=None, output=None, **arguments):
        in_args = PropertySet(**arguments)
        in_args.output = output
        with self.host.enter_action(action, in_args):
            status = (entry or self._entry)(
                action.encode(), handle or self.handle, in_args.handle, out and out.handle
            )
        in_args.release_handle()
        return status

    @property
    def has_shown_progress(self):
        return bool(self.progress) or any("%" in text for _, text in self.messages)

    def clone_instance(self):
        """Return another instance with the same clips and parameters, as Natron makes to render."""
        clone = copy.copy(self)
        PropertySet.__init__(clone)
        clone.properties = self.properties | {"OfxPropInstanceData": [None]}
        assert clone.call_action("OfxActionCreateInstance") == OK
        self.host.nodes.append(clone)
        return clone

    def destroy_instance(self):
        self.host.nodes.remove(self)
        assert self.call_action("OfxActionDestroyInstance") == OK
        assert self.progress_bar_count == 0

    def get_clip_preferences(self):
        preferences = PropertySet()
        assert self.call_action("OfxImageEffectActionGetClipPreferences", preferences) == OK
        return preferences

    def connect_input(self, name, source):
        host, clip = self.host, self.clips[name]
        clip.source = source
        clip.refresh_properties()
        if name == "Source" and source:
            host.project = host.project or clip.footage.frames[0].shape[1::-1]
            pixel_size = host.quirks.pixel_aspect, 1.0
            self.set_properties(
                OfxImageEffectPropProjectSize=np.multiply(host.project, pixel_size).tolist(),
                OfxImageEffectPropProjectOffset=np.multiply(
                    host.quirks.origin, pixel_size
                ).tolist(),
            )
        self.notify_change(name, "OfxTypeClip")

    def notify_change(
        self, name, kind="OfxTypeParameter", reason="OfxChangeUserEdited", scale=(1, 1)
    ):
        return self.call_action(
            "OfxActionInstanceChanged",
            OfxPropType=kind,
            OfxPropName=name,
            OfxPropChangeReason=reason,
            OfxPropTime=float(self.time),
            OfxImageEffectPropRenderScale=[*map(float, scale)],
        )

    def set_values(self, **values):
        for name, value in values.items():
            parameter = self.parameters[name]
            if parameter.kind == "Choice":
                value = parameter["OfxParamPropChoiceOption"].index(value)
            if parameter.kind in ("Double", "Integer") and self.host.quirks.clamps_numbers:
                for prefix in "OfxParamProp", "OfxParamPropDisplay":
                    low, high = (parameter[prefix + end] for end in ("Min", "Max"))
                    value = min(max(value, -1 if low is None else low), 1 if high is None else high)
            self.values[name] = value
            self.notify_change(name)

    def press_button(self, button, **options):
        assert self.parameters[button].kind == "PushButton"
        message_count = len(self.messages)
        if self.notify_change(button, **options) not in (OK, DEFAULT):
            raise ActionFailedError(self.messages[message_count:])

    def record_undo_step(self, name):
        """Save the values before the plug-in sets the parameter `name`, unless the step merges."""
        kind, previous = "block" if self.undo_block else "single", self._last_undo_step
        is_merged = self.host.quirks.merges_undo_steps and previous and previous[0] == kind
        # Natron also merges a step into one that set only a parameter that was created earlier.
        if self.undo_block == "begun" or (
            is_merged and (name in previous[1] or previous[1] == {"revision"})
        ):
            previous[1].add(name)
        else:
            self._last_undo_step = kind, {name}
            self.undo_stack.append((dict(self.values), previous))
        self.undo_block = self.undo_block and "begun"

    def undo_edit(self):
        self.values, self._last_undo_step = self.undo_stack.pop()

    def get_readout(self, name="status"):
        """Return a read-only parameter, after the pen has moved over the viewer."""
        self.get_overlay_lines()
        self.call_overlay("PenMotion", OfxInteractPropPenPosition=[0.0, 0.0])
        return self.values[name]

    def send_key(self, key, action="KeyDown"):
        return self.call_overlay(action, kOfxPropKeySym=KEY_SYMBOLS[key])

    def render_frame(self, time, scale=(1, 1), viewer=False, **properties):
        """Return a frame with its top row first, or raise ActionFailedError."""
        host, message_count = self.host, len(self.messages)
        arguments = {
            "OfxPropTime": float(time),
            "OfxImageEffectPropRenderScale": [*map(float, scale)],
            "OfxImageEffectPropInteractiveRenderStatus": int(viewer),
            **properties,
        }
        if host.quirks.interlaced:
            arguments["OfxImageEffectPropFieldToRender"] = (
                f"OfxField{'Lower' if time % 1 else 'Upper'}"
            )
        out_args = PropertySet()
        self.call_action("OfxImageEffectActionGetRegionOfDefinition", out_args, **arguments)
        self.call_action("OfxImageEffectActionGetRegionsOfInterest", out_args, **arguments)
        assert self.call_action("OfxImageEffectActionIsIdentity", out_args, **arguments) == DEFAULT
        if self.has_persistent_message and host.quirks.persistent_messages == "blocks":
            raise ActionFailedError("the last message was never cleared")
        bounds = host.convert_to_pixels(out_args["OfxImageEffectPropRegionOfDefinition"], scale)
        left, bottom, right, top = bounds if bounds[2] > bounds[0] else (0, 0, 8, 8)
        footage = self.clips["Source"].footage
        dtype = footage.frames[0].dtype if footage else np.float32
        tile_width, tile_height = (50, 40) if host.quirks.tiles else (right - left, top - bottom)
        rows = []
        for y in range(bottom, top, tile_height):
            rows.append([])
            for x in range(left, right, tile_width):
                size = min(tile_height, top - y), min(tile_width, right - x), 4
                uninitialised = (
                    np.empty(size, dtype) if host.quirks.shares_images else np.full(size, 77, dtype)
                )
                image = host.create_image(uninitialised[::-1], x, y)
                succeeded = self._render_tile(image, arguments)
                image.release_handle()
                if not succeeded:
                    raise ActionFailedError(
                        " ".join(t for k, t in self.messages[message_count:] if k != "Warning")
                    )
                rows[-1].append(image.pixels)
                self._check_alpha_label(image.pixels)
        return (
            np.vstack([np.hstack(row) for row in rows[::-1]]) if host.quirks.tiles else rows[0][0]
        )

    def _check_alpha_label(self, pixels):
        """Opaque means alpha at white, except where it repeats the host's own label of Source."""
        if self.host.quirks.shares_images or self.host.quirks.premultiplication == "OfxImageOpaque":
            return
        label = self.get_clip_preferences()["OfxImageEffectPropPreMultiplication"]
        white = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        assert label, "the output's premultiplication state is not set"
        assert label != "OfxImageOpaque" or (pixels[..., 3] == white).all()

    def _render_tile(self, image, arguments):
        frame_range = {"OfxImageEffectPropFrameRange": [arguments["OfxPropTime"]] * 2}
        if self.host.quirks.sequence_per_frame:
            assert (
                self.call_action(
                    "OfxImageEffectActionBeginSequenceRender", **frame_range, **arguments
                )
                == OK
            )
        window = {"OfxImageEffectPropRenderWindow": image["OfxImagePropBounds"]}
        self.render_values = dict(self.values) if self.host.quirks.queues_edits else None
        status = self.call_action("OfxImageEffectActionRender", output=image, **window, **arguments)
        self.render_values = None
        if self.host.quirks.sequence_per_frame:
            self.call_action("OfxImageEffectActionEndSequenceRender", **frame_range, **arguments)
        return status == OK

    def render_sequence(self, **options):
        count, first = len(self.clips["Source"].footage.frames), self.host.quirks.first_time
        if not self.host.quirks.sequence_per_frame:
            frame_range = [float(first), float(first + count - 1)]
            self.call_action(
                "OfxImageEffectActionBeginSequenceRender", OfxImageEffectPropFrameRange=frame_range
            )
        return [self.render_frame(first + index, **options) for index in range(count)]

    def call_overlay(self, action, **arguments):
        version = 2 if self.host.quirks.draw_suite else 1
        entry = abi.Entry(self[f"OfxImageEffectPluginPropOverlayInteractV{version}"])
        if self._viewer is None:
            self._viewer = PropertySet()
            self._viewer.redraw_count = 0
            for first in "OfxActionDescribe", "OfxActionCreateInstance":
                assert self.call_action(first, entry=entry, handle=self._viewer.handle) == OK
        return self.call_action(
            f"OfxInteractAction{action}",
            entry=entry,
            handle=self._viewer.handle,
            OfxPropEffectInstance=self.handle,
            OfxPropTime=float(self.time),
            OfxImageEffectPropRenderScale=[1.0, 1.0],
            OfxInteractPropPixelScale=[1.0, 1.0],
            **arguments,
        )

    def convert_to_canonical(self, x, y):
        """Return the canonical centre of a pixel, counted from the top left of the project."""
        quirks, height = self.host.quirks, self.host.project[1]
        return [
            (quirks.origin[0] + x + 0.5) * quirks.pixel_aspect,
            quirks.origin[1] + height - y - 0.5,
        ]

    def draw_stroke(self, points):
        """Draw a stroke, and return whether the node handled every pen event."""
        actions = ["PenDown", *["PenMotion"] * (len(points) - 1), "PenUp"]
        return all(
            self.call_overlay(action, OfxInteractPropPenPosition=self.convert_to_canonical(*point))
            == OK
            for action, point in zip(actions, [*points, points[-1]], strict=True)
        )

    def get_overlay_lines(self, kind="lines"):
        """Return the colour and points of each overlay line, without the black borders.

        `kind` is "lines" for strips, or "segments" for pairs of points.
        """
        context = PropertySet()
        context.lines, context.segments = [], []
        self.call_overlay("Draw", OfxInteractPropDrawContext=context.handle)
        return [(colour, line) for colour, line in getattr(context, kind) if any(colour)]
