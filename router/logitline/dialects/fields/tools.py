"""A chat's tools: what the template is shown, and what a grammar enforces."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from logitline.core.formats import Calls, Tool
from logitline.dialects.bodies.strict import Strict
from logitline.errors import RequestError

# Templates write a name as it is, between quotes or inside a tag.
ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Function(Strict, kw_only=True, omit_defaults=True):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    returns: dict[str, Any] | None = field(name="return", default=None)  # transformers' schemas have it
    strict: bool = False


class FunctionTool(Strict, kw_only=True):
    type: Literal["function"] = "function"
    function: Function

    @classmethod
    def of(
        cls, name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool
    ) -> "FunctionTool":
        return cls(
            function=Function(name=name, description=description, parameters=parameters, strict=strict)
        )


class _Name(Strict):
    name: str


class NamedTool(Strict, tag="function"):
    function: _Name

    @classmethod
    def of(cls, name: str) -> "NamedTool":
        return cls(_Name(name))


class Allowed(Strict):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Meta(min_length=1)]


class AllowedTools(Strict, tag="allowed_tools"):
    allowed_tools: Allowed


ToolChoice = Literal["none", "auto", "required"] | NamedTool | AllowedTools


def for_template(tools: Sequence[FunctionTool]) -> list[dict[str, Any]]:
    """The same in every dialect, and whether or not it is strict."""
    if len({tool.function.name for tool in tools}) < len(tools):
        raise RequestError("`tools`: Two tools have the same name.", param="tools")
    functions = (msgspec.structs.replace(tool.function, strict=False) for tool in tools)
    return [{"type": "function", "function": msgspec.to_builtins(function)} for function in functions]


def enforced_calls(
    tools: Sequence[FunctionTool], choice: ToolChoice, parallel: bool, beside_grammar: bool
) -> Calls | None:
    """None leaves the model free, which needs no grammar."""
    functions = {tool.function.name: tool.function for tool in tools}
    names, required = list(functions), choice == "required"
    if isinstance(choice, NamedTool):
        names, required, parallel = [choice.function.name], True, False
    elif isinstance(choice, AllowedTools):
        names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
        required = choice.allowed_tools.mode == "required"
    if missing := [name for name in names if name not in functions]:
        raise RequestError(f"`tools` has no function `{missing[0][:128]}`.", param="tool_choice")
    if required and not names:
        raise RequestError("This needs `tools`.", param="tool_choice")
    chosen = [functions[name] for name in names]
    is_free = parallel and len(names) == len(functions) and not any(each.strict for each in chosen)
    if choice == "none" or not chosen or (is_free and not (required or beside_grammar)):
        return None
    return Calls(
        tuple(Tool(each.name, _schema(each) if required or each.strict else None) for each in chosen),
        required,
        parallel,
    )


def _schema(function: Function) -> dict[str, Any]:
    schema = function.parameters or _NO_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise RequestError(f"The parameters of `{function.name}` must have the type `object`.", param="tools")
    return {"type": "object"} | schema
