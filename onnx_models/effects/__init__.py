"""EffectNet, which finds an object's shadow and reflection."""
