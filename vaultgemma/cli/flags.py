"""A command that refuses a flag with two values, of which the parser would keep the last in silence."""

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from vaultgemma.errors import InputError


class OneValueEach(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params = [copy.copy(param) for param in self.params]
        single = [param for param in params if isinstance(param, TyperOption) and not (param.multiple or param.is_flag)]
        for param in single:
            param.multiple = True
        given, _, _ = TyperCommand(self.name, params=params).make_parser(ctx).parse_args(list(args))
        for param in single:
            if len(set(given.get(param.name or "", ()))) > 1:
                raise InputError(f"{param.opts[0]} is given more than once, and takes one value. Give it once.")
        return super().parse_args(ctx, args)
