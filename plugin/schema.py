"""Read JSON that users write into msgspec structs. Errors name the field, value and fix."""

import json
import re
from collections import Counter
from typing import Annotated, Any, get_args

import msgspec

from cleanplate.errors import CleanplateError

COMMENT_FIELD = re.compile(r"[_$].*|comment")  # the only unknown fields that are ignored


class _Header(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(description="use 1")] = 1


def decode_json(text: str | bytes) -> object:
    """Return the value in JSON text, or in its UTF-8, UTF-16 or UTF-32 bytes."""
    try:
        return json.loads(text, object_pairs_hook=_build_object)
    except json.JSONDecodeError as error:
        position = f"line {error.lineno}, column {error.colno}"
        raise CleanplateError(f"not JSON at {position} ({error.msg}): correct it there") from None
    except UnicodeDecodeError:
        raise CleanplateError("not Unicode text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise CleanplateError(f"not JSON ({error}): correct it") from None


def check_version(document: object, newest_version: int) -> None:
    """Refuse a JSON object whose "version" is above `newest_version`, whatever else it holds."""
    if (version := convert_object(document, _Header).version) > newest_version:
        raise CleanplateError(f"version {version} is from a newer Cleanplate: upgrade")


def convert_object[Schema: msgspec.Struct](document: object, schema: type[Schema]) -> Schema:
    """Return a JSON object as a `schema` struct. A null field counts as absent.

    Each field's type is Annotated with a msgspec.Meta whose description is the fix for a bad
    value.
    """
    fields = {field.encode_name: field for field in msgspec.structs.fields(schema)}
    if not isinstance(document, dict):
        raise CleanplateError(f"expected one object, not {document!r:.40}: write {{...}}")
    values = {
        name: value
        for name, value in document.items()
        if value is not None and not COMMENT_FIELD.fullmatch(str(name))
    }
    try:
        return msgspec.convert(values, schema, strict=False)
    except UnicodeEncodeError as error:
        raise CleanplateError(f"{error.object!r:.60} is not valid Unicode: retype it") from None
    except msgspec.ValidationError as error:
        location = re.search(r" - at `\$\.(\w+)([^`]*)`$", str(error))
    if location:
        name, value = location[1], values[location[1]]
        indices = re.findall(r"\[(\d+)\]", location[2])
        for index in indices:
            value = value[int(index)]
        suggested_fix = get_args(fields[name].type)[-1].description
        raise CleanplateError(
            f"{name} cannot {'hold' if indices else 'be'} {value!r:.60}: {suggested_fix}"
        )
    for name in values.keys() - fields.keys():
        raise CleanplateError(f"there is no field named {name!r:.60}: use {', '.join(fields)}")
    missing = next(name for name, field in fields.items() if field.required and name not in values)
    raise CleanplateError(f'"{missing}" is missing: add it')


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated name, of which json would silently keep the last."""
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise CleanplateError(f'"{name}" is given twice in one object: keep one')
    return dict(pairs)
