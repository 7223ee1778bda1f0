"""The `echosweep serve` command."""

from typing import Annotated

from typer import Option

from service.cli import options as flags

Host = Annotated[
    str,
    Option(
        "--host",
        envvar="ECHOSWEEP_HOST",
        help="The address to bind. A non-loopback address requires ECHOSWEEP_API_KEYS.",
    ),
]
Port = Annotated[
    int, Option("--port", envvar="ECHOSWEEP_PORT", help="The port to bind. 0 selects a free port.")
]


def serve_api(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    metrics_port: flags.MetricsPort = None,
    redis_url: flags.RedisUrl = None,
    store: flags.Store = None,
    models: flags.Models = None,
    default_model: flags.DefaultModel = None,
    engine: flags.Engine = "auto",
    precision: flags.Precision = "auto",
    device: flags.Device = "auto",
    threads: flags.Threads = None,
) -> None:
    """Serve the API with both workers, or only the API if a Redis URL is set.

    Each flag has an ECHOSWEEP_* environment variable. The configuration reference lists the other
    settings.
    """
    from service.lifecycle import run_api
    from service.settings import read_settings

    settings = read_settings(
        host=host,
        port=port,
        metrics_port=metrics_port,
        redis_url=redis_url,
        store=store,
        models=models,
        default_model=default_model,
        engine=engine,
        precision=precision,
        device=device,
        threads=threads,
    )
    run_api(settings)
