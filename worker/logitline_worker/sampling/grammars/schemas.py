"""Restate what llguidance refuses in a JSON schema, so that all it then allows is valid under the original.

Where no such form is known the keyword stays, and `advice` says how to go on.
"""

import re
from collections.abc import Iterator
from functools import reduce
from itertools import combinations, islice, permutations
from typing import Any
from urllib.parse import unquote

from logitline_worker.sampling.grammars.formats import ANY_TEXT, KEY_PATTERNS, PATTERNS

Schema = dict[str, Any]

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_A_LIST = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLD_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "discriminator"}
_ANYTHING: Schema = {}
_NOTHING: Schema = {"enum": []}
_MOST_LISTS = 400  # of a set's values: 5 values in any order, or 8 in the schema's
_LOOKAROUND = re.compile(r"\(\?<?[=!]")
_ADVICE = {
    "uniqueItems": "`uniqueItems` is served only for items from an `enum` of at most 8 values. Leave it out "
    "(in pydantic, use a list for a set), and drop the duplicates from the reply",
    "propertyNames": "`propertyNames` is served only as an `enum`, a `pattern`, lengths or some formats, and "
    "without `properties`. List the keys under `properties`, or use `patternProperties`",
    "oneOf": "`oneOf` is served only if no value can match two of its branches. Use `anyOf`, or give each "
    "branch a property with a `const` of its own",
    "Unknown format": "Leave that `format` out, or give a `pattern` in its place",
    "look-around": "Write the `pattern` without look-around",
    "Unimplemented keys": "Leave these keywords out, and check the reply for them yourself",
}


def advice(error: str) -> str:
    # llguidance's own advice on oneOf would give replies that are not valid.
    error = error.partition(" Enable 'coerce_one_of'")[0].rstrip(".")
    return next((f"{error}. {way}" for cause, way in _ADVICE.items() if cause in error), error)


def servable(schema: Schema) -> Schema:
    rewriter = _Rewriter(schema)
    try:
        rewritten: Schema = rewriter.rewrite(schema)
        if rewriter.definitions:
            rewritten["$defs"] = rewritten.get("$defs", {}) | rewriter.definitions
    except (AttributeError, LookupError, TypeError, ValueError):  # llguidance will say what it lacks
        return schema
    return rewritten


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self.definitions: Schema = {}
        self._names: dict[int, str] = {}  # by the identity of an original branch

    def rewrite(self, original: Any) -> Any:
        if not isinstance(original, dict):
            return original
        if "$id" in original and original is not self._root:
            raise ValueError("references below it have another base")
        node = dict(original)
        for rule in (_format, _lookaround, self._unique_items, self._property_names, self._one_of):
            rule(node)
        for key, value in node.items():
            if key in _HOLD_ONE:
                node[key] = self.rewrite(value)
            elif key in _HOLD_A_LIST:
                node[key] = [self.rewrite(each) for each in value]
            elif key in _HOLD_BY_NAME:
                node[key] = {name: self.rewrite(each) for name, each in value.items()}
        return node

    def _unique_items(self, node: Schema) -> None:
        """A set of few values is a choice among lists."""
        if "uniqueItems" not in node:
            return
        if not node["uniqueItems"] or node.get("maxItems", 2) <= 1:
            del node["uniqueItems"]
            return
        values = self._values(node.get("items"))
        if values is None or "prefixItems" in node or node.get("type") != "array":
            return
        lengths = range(node.get("minItems", 0), min(node.get("maxItems", len(values)), len(values)) + 1)
        for arrange in (permutations, combinations):
            every = (list(chosen) for length in lengths for chosen in arrange(values, length))
            if len(lists := list(islice(every, _MOST_LISTS + 1))) <= _MOST_LISTS:
                del node["uniqueItems"]
                _also(node, {"enum": lists})
                return

    def _property_names(self, node: Schema) -> None:
        if "propertyNames" not in node or "properties" in node:
            return
        names, value = self._resolved(node["propertyNames"]), node.get("additionalProperties", True)
        rules = {key: names[key] for key in names.keys() - _NOTES if (key, names[key]) != ("type", "string")}
        pattern = _key_pattern(rules)
        if not rules:
            del node["propertyNames"]
            return
        if "patternProperties" in node:
            return
        if rules.keys() in ({"enum"}, {"const"}):
            keys = [key for key in self._values(names) or () if isinstance(key, str)]
            node["properties"] = dict.fromkeys(keys, value)
        elif pattern:
            node["patternProperties"] = {pattern: value}
        else:
            return
        del node["propertyNames"]
        node["additionalProperties"] = False

    def _one_of(self, node: Schema) -> None:
        """It is `anyOf` if each branch, with its tags required and no other keys, fails all the others."""
        if "oneOf" not in node or "anyOf" in node:
            return
        branches = list(self._branches(node["oneOf"]))
        narrowed = [self._closed(branch) for branch in branches]
        pairs = permutations(range(len(branches)), 2)
        if all(self._excludes(narrowed[one], branches[other]) for one, other in pairs):
            del node["oneOf"]
            node.pop("discriminator", None)  # llguidance follows no circular reference beside another key
            node["anyOf"] = [self._reference(*pair) for pair in zip(branches, narrowed, strict=True)]

    def _reference(self, branch: Schema, narrowed: Schema) -> Schema:
        """A definition of its own, since a branch may hold its own union."""
        if id(branch) not in self._names:
            name = self._names[id(branch)] = f"logitline-branch-{len(self._names)}"
            self.definitions[name] = self.rewrite(narrowed)
        return {"$ref": f"#/$defs/{self._names[id(branch)]}"}

    def _branches(self, options: list[Any]) -> Iterator[Schema]:
        for option in map(self._resolved, options):
            if option.keys() - _NOTES == {"oneOf"}:
                yield from self._branches(option["oneOf"])
            else:
                yield option

    def _closed(self, branch: Schema) -> Schema:
        if branch.get("type") != "object" or "properties" not in branch or "patternProperties" in branch:
            return branch
        tags = [name for name, value in branch["properties"].items() if self._values(value)]
        required = list(dict.fromkeys([*branch.get("required", ()), *tags]))
        return branch | {"required": required, "additionalProperties": False}

    def _excludes(self, branch: Schema, other: Schema) -> bool:
        """Whether it is certain that no value of `branch` is one of `other`."""
        ours, theirs = _types(branch), _types(other)
        if (ours and theirs and not ours & theirs) or self._differ(branch, other):
            return True
        if ours != {"object"}:
            return False
        own, others = branch.get("properties", {}), other.get("properties", {})
        closed = branch.get("additionalProperties") is False and "patternProperties" not in branch
        lacks_a_key = closed and any(name not in own for name in other.get("required", ()))
        required = branch.get("required", ())
        return lacks_a_key or any(self._differ(own.get(name), others.get(name)) for name in required)

    def _differ(self, one: Any, other: Any) -> bool:
        ours, theirs = self._values(one), self._values(other)
        return ours is not None and theirs is not None and not any(value in theirs for value in ours)

    def _values(self, schema: Any) -> list[Any] | None:
        """The distinct values that a schema is confined to, if it lists them."""
        schema = self._resolved(schema)
        if "const" in schema:
            return [schema["const"]]
        if "enum" in schema:
            values = schema["enum"]
            return [value for place, value in enumerate(values) if values.index(value) == place]
        return [False, True] if schema.get("type") == "boolean" else None

    def _resolved(self, schema: Any) -> Schema:
        if not isinstance(schema, dict):
            return _NOTHING if schema is False else _ANYTHING
        if schema.keys() - _NOTES != {"$ref"} or not schema["$ref"].startswith("#/"):
            return schema
        steps = (
            unquote(step).replace("~1", "/").replace("~0", "~") for step in schema["$ref"].split("/")[1:]
        )
        return self._resolved(reduce(_child, steps, self._root))


def _child(parent: Any, step: str) -> Any:
    return parent[int(step) if isinstance(parent, list) else step]


def _format(node: Schema) -> None:
    if node.get("format") in ANY_TEXT:
        del node["format"]
    elif node.get("format") in PATTERNS:
        _also(node, {"pattern": f"^({PATTERNS[node.pop('format')]})$"})


def _lookaround(node: Schema) -> None:
    """Some versions of pydantic write a Decimal as a number, or a string whose pattern looks ahead."""
    options = [option for option in node.get("anyOf", ()) if isinstance(option, dict)]
    if any(option.get("type") == "number" for option in options):
        node["anyOf"] = [option for option in options if not _LOOKAROUND.search(option.get("pattern", ""))]


def _key_pattern(rules: Schema) -> str | None:
    if rules.keys() == {"pattern"}:
        return str(rules["pattern"])
    if rules.keys() == {"format"} and rules["format"] in KEY_PATTERNS:
        return f"^({KEY_PATTERNS[rules['format']]})$"
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    return None


def _types(schema: Schema) -> set[str]:
    named = schema.get("type", [])
    return {
        "number" if name == "integer" else name for name in ([named] if isinstance(named, str) else named)
    }


def _also(node: Schema, rule: Schema) -> None:
    node["allOf"] = [*node.get("allOf", ()), rule]
