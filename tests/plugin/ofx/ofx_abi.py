"""The host's side of the OpenFX C interface, declared independently of the shim's."""

import ctypes as c
import itertools
import traceback

OK, FAILED, UNKNOWN, BAD_INDEX, NO, DEFAULT = 0, 1, 3, 10, 13, 14
H, S, I, D = c.c_void_p, c.c_char_p, c.c_int, c.c_double  # noqa: E741
P = c.POINTER
Entry = c.CFUNCTYPE(I, S, H, H, H)
FetchSuite = c.CFUNCTYPE(H, H, S, I)


class HostStruct(c.Structure):
    _fields_ = [("host", H), ("fetchSuite", FetchSuite)]


class PluginStruct(c.Structure):
    _fields_ = [
        ("pluginApi", S),
        ("apiVersion", I),
        ("pluginIdentifier", S),
        ("pluginVersionMajor", c.c_uint),
        ("pluginVersionMinor", c.c_uint),
        ("setHost", c.CFUNCTYPE(None, P(HostStruct))),
        ("mainEntry", Entry),
    ]


_KINDS = {"Pointer": H, "String": S, "Double": D, "Int": I}
_MESSAGE = H, S, S, S  # without format arguments, which Natron corrupts
# Each suite's functions in order. One that has no arguments here must not be called.
SUITES = {
    ("OfxPropertySuite", 1): {
        **{f"propSet{name}": (H, S, I, kind) for name, kind in _KINDS.items()},
        **{f"propSet{name}N": (H, S, I, P(kind)) for name, kind in _KINDS.items()},
        **{f"propGet{name}": (H, S, I, P(kind)) for name, kind in _KINDS.items()},
        **{f"propGet{name}N": () for name in _KINDS},
        "propReset": (),
        "propGetDimension": (),
    },
    ("OfxImageEffectSuite", 1): {
        "getPropertySet": (H, P(H)),
        "getParamSet": (H, P(H)),
        "clipDefine": (H, S, P(H)),
        "clipGetHandle": (H, S, P(H), P(H)),
        "clipGetPropertySet": (),
        "clipGetImage": (H, D, P(D), P(H)),
        "clipReleaseImage": (H,),
        "clipGetRegionOfDefinition": (H, D, P(D)),
        "abort": (H,),
    },
    ("OfxParameterSuite", 1): {
        "paramDefine": (H, S, S, P(H)),
        "paramGetHandle": (H, S, P(H), P(H)),
        "paramSetGetPropertySet": (),
        "paramGetPropertySet": (),
        "paramGetValue": (H, H),
        "paramGetValueAtTime": (H, D, H),
        **dict.fromkeys(["paramGetDerivative", "paramGetIntegral"], ()),
        "paramSetValue": (H, H, D),  # variadic: on Linux a pointer and a double have own registers
        **dict.fromkeys(["paramSetValueAtTime", "paramGetNumKeys", "paramGetKeyTime"], ()),
        **dict.fromkeys(["paramGetKeyIndex", "paramDeleteKey", "paramDeleteAllKeys"], ()),
        "paramCopy": (),
        "paramEditBegin": (H, S),
        "paramEditEnd": (H,),
    },
    ("OfxMessageSuite", 1): {"message": _MESSAGE},
    ("OfxMessageSuite", 2): {
        "message": _MESSAGE,
        "setPersistentMessage": _MESSAGE,
        "clearPersistentMessage": (H,),
    },
    ("OfxProgressSuite", 1): {
        "progressStart": (H, S),
        "progressUpdate": (H, D),
        "progressEnd": (H,),
    },
    ("OfxTimeLineSuite", 1): {"getTime": (), "gotoTime": (H, D), "getTimeBounds": ()},
    ("OfxInteractSuite", 1): {
        "interactSwapBuffers": (),
        "interactRedraw": (H,),
        "interactGetPropertySet": (H, P(H)),
    },
    ("OfxDrawSuite", 1): {
        "getColour": (),
        "setColour": (H, P(c.c_float)),
        "setLineWidth": (H, c.c_float),
        "setLineStipple": (),
        "draw": (H, I, P(D), I),
        "drawText": (),
    },
}


class PropertySet:
    """An object with a handle and properties. Each property is a list of one C type."""

    by_handle = {}  # noqa: RUF012
    _handles = itertools.count(16, 16)

    def __init__(self, **properties):
        self.handle = next(self._handles)
        self.by_handle[self.handle] = self
        self.properties = {}
        self.set_properties(**properties)

    def set_properties(self, **properties):
        for name, value in properties.items():
            values = value if isinstance(value, list | tuple) else [value]
            self.properties[name] = [v.encode() if isinstance(v, str) else v for v in values]

    def __getitem__(self, name):
        values = [v.decode() if isinstance(v, bytes) else v for v in self.properties.get(name, [])]
        return values[0] if len(values) == 1 else values or None

    def release_handle(self):
        self.by_handle.pop(self.handle, None)


class Properties:
    """The property suite. Like real hosts, it does not convert between types."""

    def _set_value(self, handle, name, index, value):
        values = PropertySet.by_handle[handle].properties.setdefault(name.decode(), [])
        values[index : index + 1] = [value]

    def _get_value(self, handle, name, index, out, kind):
        values = PropertySet.by_handle[handle].properties.get(name.decode())
        if values is None or not isinstance(values[0], kind):
            return UNKNOWN
        if index >= len(values):
            return BAD_INDEX
        out[0] = values[index]
        return OK

    propSetPointer = propSetString = propSetDouble = propSetInt = _set_value

    def propSetDoubleN(self, handle, name, count, values):
        PropertySet.by_handle[handle].properties[name.decode()] = values[:count]

    def propGetPointer(self, *arguments):
        return self._get_value(*arguments, int | None)

    def propGetString(self, *arguments):
        return self._get_value(*arguments, bytes)

    def propGetDouble(self, *arguments):
        return self._get_value(*arguments, float)

    def propGetInt(self, *arguments):
        return self._get_value(*arguments, int)


def build_suite(host, functions, errors, missing=()):
    """Return a suite of a host's methods. Their tracebacks are appended to `errors`."""

    def create_callback(name, arguments):
        def call_guarded(*values):
            try:
                return getattr(host, name)(*values) or OK
            except Exception:
                errors.append(traceback.format_exc())
                return FAILED

        return c.CFUNCTYPE(I, *arguments)(call_guarded)

    callbacks = [
        None if name in missing else create_callback(name, a) for name, a in functions.items()
    ]
    suite = (H * len(callbacks))(*(c.cast(callback, H) for callback in callbacks))
    suite.callbacks = callbacks
    return suite
