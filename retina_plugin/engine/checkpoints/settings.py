"""What a checkpoint says of how its run was set up. It is read as data, and nothing is run."""

import ast
from collections.abc import Mapping
from typing import Any

from retina_plugin.choices import WINDOWS_CONFIG
from retina_plugin.config.lookup import dicts_in, type_name

# Before format 4, a hook that a flag had added showed only by its note in the message hub.
_FLAG_BY_NOTE = {'hard_places': '--empty', 'has_teacher': '--teacher'}


def saved_settings(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The run's config, from its text. A value that is not written as plain data is None."""
    try:
        statements = ast.parse(checkpoint['meta'].get('cfg')).body
    except (SyntaxError, TypeError, ValueError):
        return {}
    return {
        ast.unparse(statement.targets[0]): _value_of(statement.value)
        for statement in statements
        if isinstance(statement, ast.Assign)
    }


def saved_flags(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the run was given, by keyword. An older file shows a few, in its config."""
    flags = checkpoint['meta'].get('flags')
    if isinstance(flags, Mapping):
        return dict(flags)
    settings = saved_settings(checkpoint)
    loader = settings.get('train_dataloader') or {}
    views = [step for step in dicts_in(loader) if type_name(step) == 'RandomView']
    wrapper = settings.get('optim_wrapper') or {}
    dtype = wrapper.get('dtype')
    shown = dict(
        config=_had_earlier_default(settings) and WINDOWS_CONFIG,
        batch_size=loader.get('batch_size'),
        amp='Amp' in type_name(wrapper) and dtype != 'auto',
        cfg_options=dtype not in (None, 'auto') and {'optim_wrapper.dtype': dtype},
        augment=views and views[0].get('augment'),
    )
    return {name: value for name, value in shown.items() if value}


def _had_earlier_default(settings: Mapping[str, Any]) -> bool:
    """Whether the run has the network of 0.3's default, and not from a file that it fine-tunes."""
    backbone = (settings.get('model') or {}).get('backbone') or {}
    # `--resume FILE` put that file in `load_from` too.
    is_fine_tuning = settings.get('load_from') and settings.get('resume') is not True
    return bool(backbone.get('window')) and not backbone.get('reach') and not is_fine_tuning


def saved_extensions(checkpoint: Mapping[str, Any]) -> list[str]:
    """The `flag` of each `RunExtension` that the run had."""
    notes = checkpoint.get('message_hub', {}).get('runtime_info', {})
    by_notes = [flag for note, flag in _FLAG_BY_NOTE.items() if note in notes]
    return checkpoint['meta'].get('extensions', by_notes)


def _value_of(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value_of(item) for item in items]
        case ast.Dict(keys=keys, values=values):
            return {str(_value_of(key)): _value_of(value) for key, value in zip(keys, values)}
        case ast.Call(func=ast.Name(id='dict'), keywords=keywords):
            return {keyword.arg: _value_of(keyword.value) for keyword in keywords}
    return None
