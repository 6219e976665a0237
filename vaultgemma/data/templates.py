"""A model's chat template, run as transformers runs it, but within bounds: it is code that a stranger wrote.

Jinja's sandbox keeps it from Python's objects, and bounds neither time nor memory. So here every turn of a loop, every
call and every value that is built is charged to an allowance, and what could build a huge one is checked beforehand.
"""

import contextvars
import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sized
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from vaultgemma.errors import InputError

_LONGEST_SOURCE = 2**18
# The allowance is in characters. It grows with the conversation, so that whether one is kept depends on nothing else.
_ALLOWED, _ALLOWED_PER_CHARACTER, _ALLOWED_PER_MESSAGE = 2**24, 64, 2**16
_STEP = 256  # What a turn of a loop or a call is charged.
_SECONDS_PER_STEP = 1e-4  # Far more than any takes. This stops only work that builds nothing, such as long comparisons.
_LARGEST_NUMBER = 2**64
# These turn a number, or the length of one argument times that of another, into a length.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson", "wordwrap"}
_REPEATING = {"replace", "join", "indent", "wordwrap", "translate", "tojson"}
_SEARCHING = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}  # That product is a time.
_FORMATTING = {"format", "format_map", "strftime_now"}
_WITHHELD = {"random", "pprint", "urlize", "to_bytes", "striptags", "encode"}  # By chance, or without a bound.
_TOO_MUCH = "it takes too much time or memory"


class RefusalError(Exception):
    """The template does not take a conversation. The message says why, and holds none of the conversation's text."""


class Template:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._source, self._variables = source, variables
        fix = "Restore the model's own, or use another model."
        if len(source) > _LONGEST_SOURCE:
            raise InputError(f"The chat template has over {_LONGEST_SOURCE:,} characters. {fix}")
        try:
            tree = _Metering().visit(_sandbox().parse(source))
            self._compiled = _sandbox().from_string(tree.set_environment(_sandbox()))
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The chat template is not valid, at line {error.lineno}: {error.message} {fix}") from None
        except (RecursionError, SyntaxError, ValueError, MemoryError):
            raise InputError(f"The chat template is nested too deeply, or has too long a number. {fix}") from None

    def render(self, messages: list[dict[str, str]], *, add_generation_prompt: bool, now: datetime.datetime) -> str:
        def strftime_now(pattern: str) -> str:
            return now.strftime(pattern)

        allowed = _ALLOWED + _ALLOWED_PER_MESSAGE * len(messages)
        allowed += _ALLOWED_PER_CHARACTER * sum(len(text) for message in messages for text in message.values())
        token = _allowance.set(_Allowance(allowed))
        try:
            return self._compiled.render(
                self._variables,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                strftime_now=strftime_now,
            )
        except RefusalError:
            raise
        except Exception as error:  # Whatever it is, its message could quote the conversation.
            raise RefusalError(self._in_own_words(error)) from None
        finally:
            _allowance.reset(token)

    def _in_own_words(self, error: Exception) -> str:
        if isinstance(error, jinja2.exceptions.SecurityError):
            return "it reaches outside the sandbox"
        words = str(error)
        if type(error) is jinja2.TemplateError and words and words.isprintable() and words in self._source:
            return f'it says "{words[:200]}"'
        return f"it fails with {type(error).__name__}"


class _Allowance:
    def __init__(self, characters: int) -> None:
        self._left = characters
        self._deadline = time.thread_time() + _SECONDS_PER_STEP * characters / _STEP

    def step(self) -> None:
        self.spend(_STEP)
        if time.thread_time() > self._deadline:
            raise RefusalError(_TOO_MUCH)

    def spend(self, characters: int) -> None:
        self.check(characters)
        self._left -= characters

    def check(self, characters: int) -> None:
        if characters > self._left:
            raise RefusalError(_TOO_MUCH)

    def size(self, value: Any) -> int:
        """About the length of its text. A list that holds another twice counts it twice, as its text would."""
        total, pending = 0, [value]
        while pending:
            if isinstance(item := pending.pop(), str | bytes):
                total += len(item)
            elif isinstance(item, int):
                total += item.bit_length() if abs(item) <= _LARGEST_NUMBER else self._left + 1
            elif isinstance(item, list | tuple | dict | MappingView):
                total += 8 * len(item)
                pending += item.items() if isinstance(item, dict) else item  # type: ignore[arg-type]
            elif isinstance(item, range):
                total += len(item)
            self.check(total)
        return total


_allowance: contextvars.ContextVar[_Allowance] = contextvars.ContextVar("allowance")


def _charged(value: Any) -> Any:
    allowance = _allowance.get()
    allowance.spend(len(value) if isinstance(value, str) else allowance.size(value))
    return value


def _stepping(items: Iterable[Any]) -> Iterator[Any]:
    allowance = _allowance.get()
    for item in items:
        allowance.step()
        yield item


def _check_call(name: str, arguments: list[Any]) -> None:
    """Before a filter or a method runs. The first argument is what it works on."""
    allowance = _allowance.get()
    allowance.step()
    if name in _WITHHELD:
        raise RefusalError(f"it uses {name}, which is not allowed")
    if name not in _PADDING | _REPEATING | _SEARCHING | _FORMATTING | {"round", "sum"}:
        return
    numbers = [abs(argument) for argument in arguments[1:] if isinstance(argument, int)]
    sizes = sorted(map(allowance.size, arguments))
    if name in _PADDING:
        allowance.check(max(numbers, default=0) * max(sizes[-1], 8))
    elif name == "round":
        allowance.check(max(numbers, default=0) ** 2)
    elif name == "sum":
        allowance.check(sizes[-1] * len(arguments[0]))
    if name in _REPEATING | _SEARCHING and len(arguments) > 1:
        allowance.check(_most_repeated(name, arguments, sizes))
    if name in _FORMATTING:
        patterns = " ".join(argument for argument in arguments[:2] if isinstance(argument, str))
        # A width in the pattern, or one that it takes from an argument.
        if re.search(r"%[^a-zA-Z%]*(\d{4}|\*)|\)[^a-zA-Z%]*\d{4}|:[^}]*(\d{4}|\{)", patterns):
            raise RefusalError(_TOO_MUCH)
        allowance.check(sizes[-1] * (patterns.count("%") + patterns.count("{")))


def _most_repeated(name: str, arguments: list[Any], sizes: list[int]) -> int:
    if name == "replace" and all(isinstance(argument, str) for argument in arguments[:3]) and len(arguments) > 2:
        return arguments[0].count(arguments[1]) * max(map(len, arguments[1:3]))
    return sizes[-1] * sizes[-2]


def _listed(arguments: Iterable[Any]) -> list[Any]:
    """What a lazy filter would yield must be there to be measured."""
    return [_charged(list(_stepping(each))) if isinstance(each, Iterator) else each for each in arguments]


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*arguments: Any, **named: Any) -> Any:
        listed = _listed(arguments) if name in ("join", "sum") else list(arguments)
        _check_call(name, [*listed[skipped:], *named.values()])
        result = function(*listed, **named)
        return _stepping(result) if isinstance(result, Iterator) else _charged(result)

    return metered


class _Namespace(jinja2.utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds is not measured.


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        name = getattr(function, "__name__", "")
        owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        listed = _listed(arguments) if name == "join" else list(arguments)
        given = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
        _check_call(name, [owner, *listed, *given])
        return _charged(super().call(context, function, *listed, **named))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        allowance = _allowance.get()
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, Sized) and isinstance(times, int):
                    allowance.check(allowance.size(repeated) * times)
        elif operator == "**" and isinstance(right, int):
            allowance.check(right**2)
        elif operator == "%" and isinstance(left, str | bytes):
            _check_call("format", [str(left), right])
        return _charged(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Puts a charge where the sandbox has no hook: on loops, on output, and on values that syntax alone builds."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("stepping", node.iter)
            if node.recursive:  # Its inner turns come from a call, and not from `iter`.
                node.body.insert(0, nodes.ExprStmt(_through("step", nodes.Const(None))))
        elif isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [_through("charged", child) for child in node.nodes]
        elif isinstance(node, nodes.List | nodes.Dict) or (isinstance(node, nodes.Tuple) and node.ctx == "load"):
            return _through("charged", node)
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("sliced", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, f" {name}", [], [], None, None, lineno=node.lineno)  # No template can spell that name.


class _Generation(Extension):
    """The tag by which some templates mark what the assistant writes. `chat` finds that out for any template."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True)).set_lineno(line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _sliced(value: Any) -> Any:
    _allowance.get().spend(len(value) if isinstance(value, Sized) else 0)
    return value


def _only_called(make: Callable[..., Any]) -> Callable[..., Any]:
    """A class would lend its methods to any object, and `cycler.reset(x)` leaves a mark on x."""
    return lambda *arguments, **named: make(*arguments, **named)


@functools.cache
def _sandbox() -> _Sandbox:
    """Guarantee: a template can change nothing that outlasts a call, so no conversation bears on another."""
    # Optimizing would run filters on constants as it compiles, outside any allowance.
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Generation, loopcontrols])
    sandbox.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace}
    del sandbox.globals["lipsum"]
    for name, value in sandbox.globals.items():
        if isinstance(value, type):
            sandbox.globals[name] = _only_called(value)
    filters = sandbox.filters | {"tojson": _to_json}
    sandbox.filters = {name: _metered(name, function) for name, function in filters.items()}
    hooks: dict[str, Callable[[Any], Any]] = {
        " charged": _charged,
        " sliced": _sliced,
        " stepping": _stepping,
        " step": lambda _: _allowance.get().step(),
    }
    for name, hook in hooks.items():
        # A filter that takes the context is never run at compile time.
        sandbox.filters[name] = jinja2.pass_context(lambda _, value, hook=hook: hook(value))
    return sandbox
