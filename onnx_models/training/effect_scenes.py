"""Synthetic scenes for EffectNet: figures with their shadows and reflections, at any time.

The camera is orthographic, so a shadow is an affine warp of the silhouette that the light sees.
"""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.onnx_models.training.effect_actors import (
    HEIGHT,
    WIDTH,
    Pose,
    Sun,
    compute_pose,
    create_actors,
    create_sun,
    draw_sprite,
)
from cleanplate.onnx_models.training.effect_backgrounds import (
    POSITIONS,
    ROWS,
    SHAPE,
    Image,
    TextureBank,
    blend_images,
    generate_noise,
    shift_image,
)
from cleanplate.onnx_models.training.effect_figures import Array
from cleanplate.onnx_models.training.effect_water import Water
from cleanplate.onnx_models.training.textures import sample_log_uniform

LIGHT_VIEW_SIDE = 96  # pixels


class Frame(NamedTuple):
    """A rendered frame. Each list has one float32 plane for each actor."""

    image: Image
    masks: list[Image]  # the actor as a tracker would give it
    alphas: list[Image]  # all of the actor
    darkenings: list[Image]  # the relative loss of brightness that it causes, in sRGB
    reflections: list[Image]  # the alpha of its mirror image, times the contrast in levels
    visibility: Image  # of the ground, behind every actor and occluder


class _Shadow(NamedTuple):
    sun: Sun
    coverage: Image | None  # from the sun
    transmission: Image | None  # of the ambient light


class Scene:
    """Random geometry, light and materials, which `render_frame` shows at any time."""

    def __init__(self, rng: Generator, bank: TextureBank) -> None:
        self._rng, self._is_afloat = rng, rng.random() < 0.22
        self._sine = sample_log_uniform(rng, 0.06, 0.6)  # of the camera's elevation
        self._projection = np.array([[1, 0], [0, -np.sqrt(1 - self._sine**2)], [0, self._sine]])
        has_effects = rng.random() > 0.12
        has_reflection = has_effects and rng.random() < (0.85 if self._is_afloat else 0.17)
        self._sun = create_sun(rng, has_effects and rng.random() < (0.2 if has_reflection else 0.7))
        # On water the alignment follows the reflection, so an actor seems to stand still.
        speed_gain = 0.15 if self._is_afloat and rng.random() < 0.5 else 1
        self.actors = create_actors(rng, self._sun, self._sine, speed_gain)
        has_ambient = has_effects and not self._is_afloat
        has_ambient &= rng.random() < (0.5 if self._sun.opacity or has_reflection else 0.9)
        self._ambient = rng.uniform(0.15, 0.9) * has_ambient
        self._ambient_penumbra = rng.uniform(0.1, 0.3)
        self._tint = 1 + rng.uniform(-0.3, 1) * np.array([0.12, 0, -0.22])
        self._reflectance = sample_log_uniform(rng, 0.1, 0.95) * has_reflection
        self._reflected_gain = rng.uniform(0.1, 1) if rng.random() < 0.6 else 1
        self._gloss = sample_log_uniform(rng, 0.4, 1 if self._is_afloat else 2.5)
        self._fade_rows = self.actors[0].size * sample_log_uniform(rng, 0.4, 20)
        self.parallax = rng.normal(0, sample_log_uniform(rng, 0.02, 1))  # pixels a frame
        self.shutter = rng.uniform(0, 0.8) * rng.integers(2)
        self._choose_surfaces(bank, self.actors[0].size, self.actors[0].foot)

    def _choose_surfaces(self, bank: TextureBank, size: float, foot: Array) -> None:
        rng = self._rng
        squash = max(self._sine, 0.3) ** rng.random()
        self._ground = bank.draw_background(squash, is_ground=rng.random() < 0.75)
        self._far = bank.draw_background(1, is_ground=False)
        self._skin = cv2.cvtColor(bank.draw_surface(rng.uniform(0.05, 0.5)), cv2.COLOR_RGB2GRAY)
        self._skin = cv2.merge([self._skin / self._skin.mean()] * 3)
        self._horizon = float(foot[1]) - size * sample_log_uniform(rng, 0.1, 3)
        self._has_wall = rng.random() < 0.3
        skyline = rng.normal(0, 0.1) * (POSITIONS[..., 0] - float(foot[0]))
        skyline += rng.uniform(0, 5) * generate_noise(rng, 20)
        self._far_coverage = np.clip(self._horizon - ROWS + skyline * (not self._has_wall), 0, 1)
        self._relief = generate_noise(rng, sample_log_uniform(rng, 3, 30), channels=2)
        self._relief = POSITIONS + self._relief * sample_log_uniform(rng, 0.1, 1.5)
        blotches = generate_noise(rng, sample_log_uniform(rng, 10, 120), self._sine)
        blotches += rng.uniform(0, 0.5) * generate_noise(rng, 6, self._sine)
        threshold = rng.uniform(0.3, 1.5) if rng.random() < 0.4 else 9
        self._scenery_shadow = np.clip((blotches - threshold) * rng.uniform(1, 10), 0, 1)
        self._sway = rng.uniform(0, 2) * (rng.random() < 0.25)  # pixels, of the scenery's shadow
        self._water = None
        if self._is_afloat:
            self._water = Water(rng, self._sine, self._ground, None)
        elif rng.random() < 0.12:
            shoreline = float(foot[1]) + size * rng.normal(-0.15, 0.2)
            self._water = Water(rng, self._sine, bank.draw_background(squash, True), shoreline)
        self._occluder = _draw_occluder(rng) if rng.random() < 0.35 else None
        self._occluder_colour = bank.draw_surface(rng.uniform(0.05, 0.6))
        self._occluder_speed = rng.normal(0, sample_log_uniform(rng, 0.1, 2.5))

    def render_frame(self, time: float) -> Frame:
        """Return the scene at `time`, in frames, as the ground's alignment to time 0 shows it.

        The frame has `darkenings` only at time 0.
        """
        poses = [compute_pose(actor, time) for actor in self.actors]
        image = self._water.render_surface(self._ground, time) if self._water else self._ground
        far = shift_image(self._far, self.parallax * time * (not self._has_wall))
        image = blend_images(image, far, self._far_coverage)
        image, darkenings = self._apply_shadows(image, poses, time)
        reflections, masks, alphas = ([np.zeros(SHAPE, np.float32)] * len(poses) for _ in range(3))
        order = np.argsort([pose.origin[1] for pose in poses]).tolist()
        for index in order if self._reflectance else ():
            image, reflections[index] = self._apply_reflection(image, poses[index])
        visibility = np.ones(SHAPE, np.float32)
        layers = []
        if self._occluder is not None:
            shift = self._occluder_speed * time
            layers = [
                (shift_image(self._occluder_colour, shift), shift_image(self._occluder, shift))
            ]
            visibility -= layers[0][1]
        for index in reversed(order):
            colour, alpha, tracked = draw_sprite(poses[index], self._projection, self.shutter)
            masks[index], alphas[index] = tracked * visibility, alpha * visibility
            visibility = visibility * (1 - alpha)
            layers.append((colour * self._skin, alpha))
        for colour, alpha in reversed(layers):
            image = blend_images(image, colour, alpha)
        return Frame(image, masks, alphas, darkenings, reflections, visibility)

    def _apply_shadows(
        self, image: Image, poses: list[Pose], time: float
    ) -> tuple[Image, list[Image]]:
        """Return the shaded image and, at time 0, the darkening that each actor causes."""
        shadows = [self._cast_shadows(pose) for pose in poses]
        scenery = shift_image(self._scenery_shadow, self._sway * np.sin(time / 3))

        def compute_light(excluded: _Shadow | None) -> Image:
            blocked, light = scenery, np.ones(SHAPE, np.float32)
            for sun, coverage, transmission in (s for s in shadows if s is not excluded):
                if transmission is not None:
                    light *= transmission
                if coverage is not None and sun is self._sun:
                    blocked = np.maximum(blocked, coverage)
                elif coverage is not None:
                    light *= 1 - sun.opacity * coverage
            return light * (1 - (self._sun.opacity or 0.6) * blocked)

        light = compute_light(None)
        exponent = cv2.log(light) / 2.2
        gain = cv2.exp(cv2.merge([exponent * float(tint) for tint in self._tint]))
        ratios = [light / compute_light(shadow) for shadow in shadows if time == 0]
        return image * gain, [1 - cv2.pow(ratio, 1 / 2.2) for ratio in ratios]

    def _cast_shadows(self, pose: Pose) -> _Shadow:
        sun, size, coverage, transmission = pose.actor.sun, pose.actor.size, None, None
        if sun.opacity and sun.drop is not None:
            shifted = pose._replace(origin=pose.origin + size * sun.drop)
            alpha = draw_sprite(shifted, self._projection, self.shutter).alpha
            coverage = cv2.GaussianBlur(alpha, (0, 0), size * sun.penumbra)
        elif sun.opacity:
            cast = self._project_silhouette(pose, sun.ray, size * sun.penumbra)
            coverage = cv2.remap(cast, self._relief, None, cv2.INTER_LINEAR)
        if self._ambient and sun.drop is None:
            ray, penumbra = sun.ray * [0.1, 1, 0.1], size * self._ambient_penumbra
            transmission = 1 - self._ambient * self._project_silhouette(pose, ray, penumbra)
        return _Shadow(sun, coverage, transmission)

    def _project_silhouette(self, pose: Pose, ray: Array, penumbra: float) -> Image:
        """Return the shadow's coverage. `penumbra` is the blur at the figure's top, in pixels."""
        actor, points, origin = pose
        x, _, z = ray  # its y is -1, and both axes are perpendicular to it
        axes = np.array([[1, -x * z], [x, z], [0, 1 + x * x]])
        zoom = LIGHT_VIEW_SIDE / (3.2 * actor.size)
        axes *= zoom / np.linalg.norm(axes, axis=0)
        offset = LIGHT_VIEW_SIDE / 2 - points.mean(axis=0) @ axes
        view = np.zeros((LIGHT_VIEW_SIDE, LIGHT_VIEW_SIDE, 3), np.uint8)
        heights = [points[span, 1].max() / actor.size for span, _, _ in actor.figure.parts]
        values = np.c_[np.full(len(heights), 255), 255 * (np.array(heights) < 0.45)]
        actor.figure.draw_parts(view, points @ axes + offset, values, zoom)
        whole, lower_parts = (view[..., index] / np.float32(255) for index in (0, 1))
        low = cv2.GaussianBlur(lower_parts, (0, 0), 0.3 * penumbra * zoom + 0.3)
        silhouette = np.maximum(low, cv2.GaussianBlur(whole, (0, 0), penumbra * zoom + 0.3))

        def project_onto(surface: list[list[float]]) -> Image:
            matrix = axes.T @ np.array(surface)  # from a pixel's offset from `origin`
            matrix[:, 2] += offset - matrix[:, :2] @ origin
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            return cv2.warpAffine(silhouette, matrix, SHAPE[::-1], flags=flags)

        ground = project_onto([[1, 0, 0], [0, 0, 0], [0, 1 / self._sine, 0]])
        ground *= 1 - self._far_coverage
        base, slope = self._horizon - origin[1], 1 / self._projection[1, 1]
        if not (self._has_wall and ray[2] < 0 and base < 0):
            return ground
        wall = project_onto([[1, 0, 0], [0, slope, -base * slope], [0, 0, base / self._sine]])
        return ground + wall * self._far_coverage

    def _apply_reflection(self, image: Image, pose: Pose) -> tuple[Image, Image]:
        """Return the image with an actor's mirror image, and the visibility of that in levels."""
        actor = replace(pose.actor, rope_ends=pose.actor.rope_ends * [1, -1])
        mirrored = Pose(actor, pose.points * [1, -1, 1], pose.origin)
        colour, alpha, _ = draw_sprite(mirrored, self._projection, self.shutter)
        depth = np.abs(ROWS[:, :1] - float(pose.origin[1]))
        alpha *= self._reflectance * np.exp(-depth / self._fade_rows)
        linear = np.square(colour * self._skin) * cv2.merge([alpha * self._reflected_gain] * 3)
        layer = cv2.GaussianBlur(cv2.merge([linear, alpha]), (0, 0), self._gloss)
        layer = self._water.apply_ripples(layer) if self._water else layer
        alpha = layer[..., 3].copy()
        result = np.square(image) * cv2.merge([1 - alpha] * 3)
        result = cv2.sqrt(result + cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB))
        change = cv2.cvtColor(cv2.absdiff(result, image), cv2.COLOR_RGB2GRAY)
        return result, alpha * ((change * alpha).sum() / (np.square(alpha).sum() + 0.3))


def _draw_occluder(rng: Generator) -> Image:
    """Return the alpha of foliage or of posts."""
    if rng.random() < 0.5:
        noise = generate_noise(rng, 50) + rng.random() * generate_noise(rng, 4)
        noise += 2 * ROWS / HEIGHT if rng.random() < 0.6 else 1.5  # mostly at the bottom
        return np.clip(3 * (noise - rng.uniform(2.2, 3.2)), 0, 1)
    posts = np.zeros(SHAPE, np.float32)
    for x in rng.uniform(0, WIDTH, rng.integers(1, 8)):
        top = int(x + rng.normal(0, 12)), int(rng.uniform(-100, HEIGHT - 30))
        bottom = int(x), int(rng.uniform(0.6, 1.4) * HEIGHT)
        cv2.line(posts, top, bottom, [1], int(sample_log_uniform(rng, 1, 15)))
    return posts
