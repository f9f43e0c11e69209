"""Reads a JSON schema, for the syntaxes whose arguments are not JSON and so cannot be left to llguidance."""

import json
import re
from collections.abc import Callable
from functools import reduce
from itertools import combinations
from typing import Any, Self
from urllib.parse import unquote

from logitline.core.formats.lark import ANY, Lark, either, literal

Node = dict[str, Any]

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
        "unevaluatedProperties",
    ),
}
_FOR_ANY_TYPE = ("type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not", "if", "$dynamicRef")
_RULES = frozenset(_FOR_ANY_TYPE).union(*_KEYWORDS.values())

_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    "|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOST = r"[a-z0-9]+([.-][a-z0-9]+)*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "hostname": _HOST,
    "ipv4": rf"({_OCTET}\.){{3}}{_OCTET}",
    "email": rf"[A-Za-z0-9]+([._+-][A-Za-z0-9]+)*@{_HOST}\.[a-z]{{2,}}",
    "uri": rf"[a-z]+://{_HOST}(:[0-9]{{1,4}})?([/?]([A-Za-z0-9._~!$()*+,;=:@/?&-]|%[0-9A-F]{{2}})*)?(#\w*)?",
} | dict.fromkeys(("binary", "password", "path", "file-path", "directory-path"), "(?s:.*)")
# A schema's classes are ASCII, and llguidance's are not.
_RESPELLED = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


class Unenforceable(Exception):
    """Says why, as a clause about the tool."""


class Budget:
    """For the schemas of one request, in which each reference can double the work."""

    def __init__(self) -> None:
        self._steps = 100_000

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise Unenforceable("the tools' schemas are too large, or have too many alternatives")


class Schema:
    """A part of a tool's schema. A branch is one with a single `type`, and no reference or alternatives."""

    def __init__(self, node: Node, root: Node, budget: Budget) -> None:
        self.node, self._root, self._budget = node, root, budget

    @classmethod
    def of_arguments(cls, parameters: Node | None, budget: Budget) -> Self:
        root = {"type": "object"} | (parameters or {})
        if root["type"] != "object":
            raise Unenforceable("its `parameters` are not of the type `object`")
        schema = cls(root, root, budget)
        if parameters and _rules(parameters).keys() == {"$ref"}:
            # pydantic's form for a model that holds itself. llguidance follows no circle beside a type.
            is_object = _rules(schema._target(root["$ref"])).get("type") == "object"
            return cls(parameters, parameters, budget) if is_object else schema
        return schema

    @property
    def type(self) -> str:
        return str(self.node["type"])

    def part(self, node: Node | bool) -> "Schema":
        return Schema(_rules(node), self._root, self._budget)

    def standalone(self, around: Callable[[Node], Node] = dict) -> Node:
        """With all that it refers to. `around` puts it into a larger schema."""
        names: dict[str, str] = {}
        definitions: Node = {}

        def copied(node: Any) -> Any:
            if isinstance(node, list):
                return [copied(each) for each in node]
            if not isinstance(node, dict):
                return node
            self._budget.spend(1)
            copy = _rules(node)
            for key, rule in copy.items():
                if key in ("properties", "patternProperties"):
                    copy[key] = {name: copied(each) for name, each in rule.items()}
                elif key == "$ref":
                    if rule not in names:
                        name = names[rule] = str(len(names))
                        definitions[name] = copied(self._target(rule))
                    copy[key] = f"#/$defs/{names[rule]}"
                elif key not in ("const", "enum"):
                    copy[key] = copied(rule)
            return copy

        whole = around(copied(self.node))
        whole |= {"$defs": definitions} if definitions else {}
        self._budget.spend(len(json.dumps(whole)) // 100)
        return whole

    def branches(self) -> list["Schema"]:
        return [self.part(branch) for branch in self._split(_rules(self.node))]

    def only(self, *known: str) -> None:
        """Refuses a branch that has any other rule."""
        if "oneOf" in self.node:
            raise Unenforceable("the branches of a `oneOf` may overlap, so use `anyOf`")
        if others := [key for key in self.node if key not in ("type", *known)]:
            raise Unenforceable(f"`{others[0]}` is not served for this {self.type}")

    def members(
        self, lark: Lark, member: Callable[[str | None, "Schema"], str], separator: str, *, sort: bool = False
    ) -> str:
        """The inside of an object's branch. `member` gets None for the keys that the schema leaves open."""
        self.only("properties", "required", "additionalProperties")
        required, further = self.node.get("required", []), self.node.get("additionalProperties")
        listed = self.node.get("properties", {})
        listed = listed | {key: True if further is None else further for key in required if key not in listed}
        keys = [key for key in listed if listed[key] is not False or key in required]
        if sort:
            keys.sort(key=str.lower)
        members = [(member(key, self.part(listed[key])), key in required) for key in keys]
        # A model that is shown a list of arguments, even an empty one, has no use for others.
        if listed or further is False or (further is None and "properties" in self.node):
            return lark.members(members, None, separator)
        return lark.members([], lark.rule(member(None, self.part(further or True))), separator)

    def text(self) -> str:
        """A string's branch, as the expression of a terminal for its bare characters."""
        if "const" in self.node:
            self.only("const", "format")
            return literal(self.node["const"])
        self.only(*_KEYWORDS["string"])
        node, terms = self.node, [ANY]
        if "minLength" in node or "maxLength" in node:
            most = int(node["maxLength"]) if "maxLength" in node else ""
            terms.append(f"/(?s:.{{{int(node.get('minLength', 0))},{most}}})/")
        if "format" in node:
            if node["format"] not in _FORMATS:
                raise Unenforceable(f"the `format` {node['format']} is not served, so give a `pattern`")
            terms.append(_regex(_FORMATS[node["format"]]))
        if "pattern" in node:
            pattern = node["pattern"]
            starts, ends = pattern.startswith("^"), bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
            inner = _regex(f"(?:{pattern[starts : len(pattern) - ends]})")
            terms.append(f"({'' if starts else ANY} {inner} {'' if ends else ANY})")
        return "(" + " & ".join(terms) + ")"

    def any_branch(self, expression: Callable[["Schema"], str]) -> str:
        if not (branches := self.branches()):
            raise Unenforceable("a part of its schema allows no value")
        return either(map(expression, branches))

    def _split(self, node: Node) -> list[Node]:
        self._budget.spend(1)
        key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf", "enum") if key in node), None)
        if key is None:
            return _by_type(node)
        rest, value = {name: rule for name, rule in node.items() if name != key}, node[key]
        if key == "$ref":
            return self._split(_both(rest, self._target(value)))
        if key == "allOf":
            return self._split(reduce(_both, value, rest))
        if key == "enum":
            self._budget.spend(len(value))
            values = [each for each in value if rest.get("const", each) == each]
            return [branch for each in values for branch in _by_type(rest | {"const": each})]
        groups = [self._split(_both(rest, option)) for option in value]
        branches = [branch for group in groups for branch in group]
        if key == "anyOf":
            return branches
        self._budget.spend(len(branches) ** 2 // 10)
        if all(_apart(a, b) for one, other in combinations(groups, 2) for a in one for b in other):
            return [_with_tags(branch) for branch in branches]
        return [branch | {"oneOf": value} for branch in branches]

    def _target(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise Unenforceable(f"the reference {reference} is not a path within its schema")
        target: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return target


def _rules(node: Node | bool) -> Node:
    if isinstance(node, bool):
        return {} if node else {"enum": []}
    return {
        key: rule for key, rule in node.items() if key in _RULES and (key, rule) != ("uniqueItems", False)
    }


def _both(one: Node, other: Node | bool) -> Node:
    rules = _rules(other)
    clashes = [key for key in one if rules.get(key, one[key]) != one[key]]
    if ("properties" in one) != ("properties" in rules):
        clashes += {"additionalProperties"}.intersection(rules if "properties" in one else one)
    if clashes:
        raise Unenforceable(f"its schema combines two parts that both decide `{clashes[0]}`")
    return one | rules


def _by_type(node: Node) -> list[Node]:
    named = node.get("type", ["object"] if "properties" in node else list(_TYPES.values()))
    types = [named] if isinstance(named, str) else named
    if "const" in node:
        own = _TYPES[type(node["const"])]
        types = [own] if own in types or (own == "integer" and "number" in types) else []
    if unknown := set(types).difference(_TYPES.values()):
        raise Unenforceable(f"JSON has no type `{min(unknown)}`")
    return [
        {key: node[key] for key in (*_FOR_ANY_TYPE, *_KEYWORDS.get(name, ())) if key in node} | {"type": name}
        for name in types
    ]


def _tags(branch: Node) -> Node:
    properties = branch.get("properties", {})
    return {key: rule["const"] for key, rule in properties.items() if "const" in _rules(rule)}


def _with_tags(branch: Node) -> Node:
    tags = _tags(branch)
    return branch | {"required": [*branch.get("required", ()), *tags]} if tags else branch


def _apart(one: Node, other: Node) -> bool:
    if "const" in one and "const" in other:
        return bool(one["const"] != other["const"])
    if one["type"] != other["type"]:
        return {one["type"], other["type"]} != {"integer", "number"}
    theirs = _tags(other)
    return any(theirs.get(key, tag) != tag for key, tag in _tags(one).items())


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"\\.|[/\n]", lambda found: _RESPELLED.get(found[0], found[0]), pattern) + "/"
