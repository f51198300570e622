"""A target frame and the frames near it, stabilised by the camera's motion."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops import stack
from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import Homography


@dataclass(frozen=True)
class StackParameters:
    """The comparison of two views."""

    tolerance: float = 12.0  # the tone-mapped difference at which the mismatch is 0.5


PARAMETERS = StackParameters()


@dataclass(frozen=True)
class ViewStack:
    """View 0 is the target. Points are in working pixels from the corner of `window`."""

    device: Device
    frame: int
    window: Window  # in working pixels; its size is a multiple of 4
    images: DeviceArray  # see `stack.upload_stack`
    views: stack.Views
    to_frames: Homography  # (views, 3, 3): from stabilised points to each frame's working pixels
    target: Image  # uint8 (height, width, 4): view 0 over `window`
    hole: Mask  # bool, over `window`

    @property
    def times(self) -> stack.Array:
        """Each view's frame number minus the target's."""
        return self.views.times

    @property
    def bounds(self) -> Window:
        """`window` in the stack's own coordinates."""
        return Window(0, 0, self.window.width, self.window.height)

    @cached_property
    def following_background(self) -> stack.DeviceStack:
        """The stack whose background follows the dense motion."""
        return stack.upload_stack(self.device, self.images, self.views, PARAMETERS.tolerance)

    @cached_property
    def following_camera(self) -> stack.DeviceStack:
        """The stack whose background follows the camera alone, so that no layer can drag it."""
        views = self.views._replace(residuals=np.zeros((len(self.times), 2, 2, 2), np.float32))
        return stack.upload_stack(self.device, self.images, views, PARAMETERS.tolerance)

    def create_identity_warps(self) -> Homography:
        """Return (views, 3, 3): the warps of a layer that moves with the camera's homography."""
        return np.tile(np.eye(3), (len(self.times), 1, 1))

    def map_background(self, index: int, points: Points) -> Points:
        """Return the stabilised positions in view `index` of background `points` (1, count, 2)."""
        nodes: Points = points * np.float32(0.25) - np.float32(0.375)
        residual = self.views.residuals[index]
        return points + cv2.remap(
            residual, nodes, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
        )


def create_pixel_points(window: Window) -> Points:
    """Return the float32 position of each pixel of `window`: (height, width, 2)."""
    points = np.empty((*window.shape, 2), np.float32)
    points[..., 0] = np.arange(window.x, window.x + window.width)
    points[..., 1] = np.arange(window.y, window.y + window.height)[:, None]
    return points
