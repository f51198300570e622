"""Effects in the Segment node's viewer."""

import numpy as np
from effect_shots import compute_recall, make_effect_shot
from ofx_host import Footage

from cleanplate.plugin.session.outlines import EFFECT_COLOURS
from cleanplate.plugin.session.packed_strokes import unpack_drawing


def test_the_overlay_shows_the_shadow_and_a_stroke_on_it_subtracts_it(open_host):
    shot = make_effect_shot("shadow", frame_count=6)
    plates = (shot.plates / np.float32(255)) ** 2.2
    node = open_host().add_node("Segment", {"Source": Footage(plates)}, quality="draft")
    node.draw_stroke([(34, 24), (66, 24), (66, 88), (34, 88)])
    node.set_values(view="overlay")
    image, is_shadow = node.render_frame(1003), shot.effects[2]
    assert compute_recall([image[..., 3]], is_shadow[None]) > 0.95
    node.time = 1003
    hatch, _ = (p for c, p in node.get_overlay_lines("segments") if c == EFFECT_COLOURS["shadow"])
    centre = node.convert_to_canonical(*np.argwhere(is_shadow).mean(axis=0)[::-1])
    assert np.abs(hatch.mean(axis=0) - centre).max() < 8

    node.set_values(effect="shadow", tool="subtract")
    node.time = 1003
    node.draw_stroke([tuple(np.argwhere(is_shadow).mean(axis=0)[::-1].round().tolist())])
    assert unpack_drawing(node.values["strokes"]).strokes[-1].effect == "shadow"
    assert compute_recall([node.render_frame(1003)[..., 3]], is_shadow[None]) < 0.2

    node.set_values(tool="add")
    node.time = 1002
    node.draw_stroke([(90, 95)])
    assert node.get_overlay_lines()[0][0] == EFFECT_COLOURS["shadow"]
