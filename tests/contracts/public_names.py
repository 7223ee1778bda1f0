"""Describes each public interface as a set of `key > key = value` lines.

A snapshot holds names, types and defaults, but no prose. It is satisfied when each of its lines is
still present, so additions are allowed.
"""

import dataclasses
import inspect
import json
from typing import Literal, get_args, get_origin, is_typeddict

import echosweep_client
import typer.main
from prometheus_client.parser import text_string_to_metric_families

from service.cli.main import create_app
from service.settings import Settings
from tests.contracts import samples

PROSE_KEYS = {"description", "summary", "title", "examples", "info"}


def flatten_document(value, path=()):
    """Yield one line for each scalar. List items are keyed by their `name`, never their index."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if not (key in PROSE_KEYS and path[-1:] != ("properties",)):
                yield from flatten_document(item, (*path, key))
    elif isinstance(value, list | tuple) and value:
        for item in value:
            if isinstance(item, dict) and "name" in item:
                fields = {key: field for key, field in item.items() if key != "name"}
                yield from flatten_document(fields, (*path, item["name"]))
            else:
                yield from flatten_document(item, path)
    elif value in ({}, [], ()):
        yield " > ".join(path)
    else:
        yield f"{' > '.join(path)} = {json.dumps(value, default=str)}"


def list_key_paths(value, path):
    """Yield the path of each key in a JSON value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path} > {key}"
            yield from list_key_paths(item, f"{path} > {key}")
    elif isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, path)


def describe_command(command):
    description = {}
    argument_count = 0
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            argument_count += 1
            names = [f"argument {argument_count}"]
        else:
            names = [*parameter.opts, *parameter.secondary_opts]
        annotation = parameter.type_descriptor.annotation
        if get_origin(annotation) is Literal:
            attributes = {"choices": get_args(annotation)}
        else:
            attributes = {"type": annotation.__name__}
        if not parameter.required:
            attributes["default"] = parameter.default
        if parameter.envvar:
            attributes["variable"] = parameter.envvar
        description |= dict.fromkeys(names, attributes)
    subcommands = getattr(command, "commands", {})
    return description | {name: describe_command(child) for name, child in subcommands.items()}


def describe_command_line():
    return set(flatten_document(describe_command(typer.main.get_command(create_app()))))


def describe_settings():
    prefix = Settings.model_config["env_prefix"]
    properties = Settings.model_json_schema()["properties"]
    return set(flatten_document({prefix + key.upper(): item for key, item in properties.items()}))


def describe_parameters(function):
    description = {}
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            description["**"] = {}
        elif parameter.kind is parameter.VAR_POSITIONAL:
            description["*"] = {}
        elif parameter.name != "self":
            attributes = {} if parameter.kind is parameter.KEYWORD_ONLY else {"index": index}
            if parameter.default is not parameter.empty:
                attributes["default"] = parameter.default
            description[parameter.name] = attributes
    return description


def describe_class(cls):
    if is_typeddict(cls):
        return {"keys": list(cls.__annotations__)}
    description = {"bases": [base.__name__ for base in cls.__mro__]}
    if dataclasses.is_dataclass(cls) or inspect.get_annotations(cls):
        description["fields"] = list(inspect.get_annotations(cls))
    for name, member in vars(cls).items():
        if isinstance(member, property):
            description[name] = "property"
        elif inspect.isroutine(member) and not name.startswith("_"):
            description[name] = describe_parameters(getattr(cls, name))
    if "__init__" in vars(cls) and not dataclasses.is_dataclass(cls):
        description["__init__"] = describe_parameters(cls.__init__)
    return description


def describe_client():
    classes = {name: getattr(echosweep_client, name) for name in echosweep_client.__all__}
    return set(flatten_document({name: describe_class(cls) for name, cls in classes.items()}))


def describe_openapi(http):
    return set(flatten_document(http.get("/openapi.json").json()))


def describe_metrics(http):
    """Describe the metrics of a server that has finished a job."""
    samples.segment_scan(http)
    lines = set()
    for family in text_string_to_metric_families(http.get("/metrics").text):
        if family.name.startswith("echosweep_") and not family.name.endswith("_created"):
            lines.add(f"{family.name} > type = {family.type}")
            labels = {label for sample in family.samples for label in sample.labels}
            lines |= {f"{family.name} > label = {label}" for label in labels}
    return lines


def describe_arrays(data, path):
    return {
        f"{path} > {name} = {array.ndim}-D {'str' if array.dtype.kind == 'U' else array.dtype}"
        for name, array in samples.load_arrays(data).items()
    }


def describe_outputs(http, job_id):
    """Describe the responses, result files and JSON reports that OpenAPI leaves untyped."""
    response = samples.segment_scan(http)
    result_directory = samples.VERSION_1 / "result"
    documents = {
        "POST /segment": response.json() | {"counts": {}},
        "report.json": json.loads(samples.download_result(http, job_id, "report.json")),
        "inspect cloud": json.loads(
            samples.run_command("inspect", samples.SCAN, "--json", "--model", samples.MODEL)
        ),
        "inspect capture": json.loads(samples.run_command("inspect", samples.CAPTURE, "--json")),
        "compare": json.loads(
            samples.run_command(
                *("compare", result_directory, samples.VERSION_1 / "capture.clean.npz"),
                *("--json", "--engine", "torch", "--device", "cpu"),
            )
        ),
    }
    npz_body = samples.segment_scan(http, output="npz", logits=True).content
    return {
        *(line for path, value in documents.items() for line in list_key_paths(value, path)),
        *(f"POST /segment > header = {name}" for name in response.headers),
        *describe_arrays(npz_body, "POST /segment?output=npz"),
        *describe_arrays(samples.download_result(http, job_id, "depth.npz"), "depth.npz"),
    }


def read_snapshot(name):
    return set((samples.SNAPSHOTS / f"{name}.txt").read_text().splitlines())
