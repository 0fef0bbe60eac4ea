"""The ways in which a new OpenAPI document breaks a client that was written against an old one.

A request that the old document allows must still be allowed, and mean the same. A response that the new one
allows must be one that the old one allowed, but for added fields.
"""

import math

# These describe a value and do not constrain it.
NOTES = {"title", "description", "examples", "deprecated"}
LOWER = {"minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"}
UPPER = {"maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"}
# A change to any keyword that is not named here counts as a break, since nothing shows it to be safe.
UNDERSTOOD = {"type", "default", "enum", "items", "properties", "required", "additionalProperties"}


def breaking_changes(old, new):
    return list(_Comparison(old, new).of_documents())


class _Comparison:
    def __init__(self, old, new):
        self._old, self._new = old, new

    def of_documents(self):
        if any(way not in self._new["security"] for way in self._old["security"]):
            yield "a way to authenticate is gone"
        for path, methods in self._old["paths"].items():
            for method, old in methods.items():
                where = f"{method.upper()} {path}"
                if new := self._new["paths"].get(path, {}).get(method):
                    yield from self._of_operations(where, old, new)
                else:
                    yield f"{where}: is gone"

    def _of_operations(self, where, old, new):
        if old["operationId"] != new["operationId"]:  # Generated clients name their methods by it.
            yield f"{where}: operationId changed"
        yield from self._of_schemas(f"{where} request", _request(old), _request(new), sent=True)
        yield from self._of_schemas(f"{where} response", _response(old), _response(new), sent=False)

    def _of_schemas(self, where, old, new, sent):
        """Whatever one side can write, in any of its forms, the other must read in one of its own."""
        if sent and "default" in old and old["default"] != new.get("default"):
            yield f"{where}: default changed"
        olds, news = _forms(self._old, old), _forms(self._new, new)
        for written in olds if sent else news:
            pairs = [
                (written, read) if sent else (read, written)
                for read in (news if sent else olds)
                if _holds(read.get("type"), written.get("type"))
            ]
            if pairs:
                yield from min((list(self._of_forms(where, *pair, sent)) for pair in pairs), key=len)
            else:
                kind = written.get("type", "anything")
                yield f"{where}: no longer takes {kind}" if sent else f"{where}: may now be {kind}"

    def _of_forms(self, where, old, new, sent):
        written, read = (old, new) if sent else (new, old)
        for word in sorted((old.keys() | new.keys()) - NOTES - UNDERSTOOD):
            if word in LOWER:
                safe = read.get(word, -math.inf) <= written.get(word, -math.inf)
            elif word in UPPER:
                safe = read.get(word, math.inf) >= written.get(word, math.inf)
            else:
                safe = word not in read or read[word] == written.get(word)
            if not safe:
                yield f"{where}: {word} changed"
        if "enum" in read and not ("enum" in written and set(written["enum"]) <= set(read["enum"])):
            yield f"{where}: enum changed"
        if "items" in read:
            yield from self._of_schemas(f"{where}[]", old.get("items", {}), new.get("items", {}), sent)
        yield from self._of_fields(where, old, new, sent)

    def _of_fields(self, where, old, new, sent):
        written, read = (old, new) if sent else (new, old)
        fields = new.get("properties", {})
        for name, field in old.get("properties", {}).items():
            if name in fields:
                yield from self._of_schemas(f"{where}.{name}", field, fields[name], sent)
            else:
                yield f"{where}.{name}: is gone"
        for name in sorted(set(read.get("required", ())) - set(written.get("required", ()))):
            if name in fields:
                yield f"{where}.{name}: is {'now' if sent else 'no longer'} required"
        others = [form.get("additionalProperties", {}) for form in (old, new)]
        if False not in others and any(others):
            yield from self._of_schemas(f"{where}.*", *others, sent)
        elif sent and others[0] is not False and others[1] is False:
            yield f"{where}: no longer takes other fields"


def _forms(document, schema):
    if "$ref" in schema:
        return _forms(document, document["components"]["schemas"][schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return [form for each in schema["anyOf"] for form in _forms(document, each)]
    return [schema]


def _holds(wide, narrow):
    return wide in (None, narrow) or (wide, narrow) == ("number", "integer")


def _request(operation):
    """The parameters and the body, as the fields of one object."""
    parameters = {f"{each['in']}:{each['name']}": each for each in operation.get("parameters", ())}
    bodies = operation.get("requestBody", {}).get("content", {})
    return {
        "properties": {name: each["schema"] for name, each in (parameters | bodies).items()},
        "required": [name for name, each in parameters.items() if each.get("required")],
    }


def _response(operation):
    return {
        "properties": {
            f"{status}:{media_type}": body.get("schema", {})
            for status, response in operation["responses"].items()
            for media_type, body in response["content"].items()
        }
    }
