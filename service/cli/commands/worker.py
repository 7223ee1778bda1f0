"""The `echosweep worker` command."""

from typing import Annotated, Literal

from typer import Option

from service.cli import options as flags

QueueName = Annotated[
    Literal["segment", "reconstruct"], Option("--queue", help="The queue to consume.")
]
Host = Annotated[
    str, Option("--host", envvar="ECHOSWEEP_HOST", help="The address to bind for --metrics-port.")
]


def start_worker(
    queue_name: QueueName,
    host: Host = "127.0.0.1",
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
    """Run one cluster worker, which consumes a Redis queue.

    Each flag except --queue has an ECHOSWEEP_* environment variable. The configuration reference
    lists the other settings.
    """
    from service.lifecycle import run_worker
    from service.settings import read_settings

    settings = read_settings(
        host=host,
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
    run_worker(settings, queue_name)
