"""The settings that workers use. `service.settings` adds those of the API."""

from platformdirs import user_data_path
from pydantic import Field, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from models.clouds.options import CloudLimits
from models.runtime.options import EngineName, Precision, RuntimeOptions
from models.spl.settings import CaptureLimits
from workers.broker.queue import IN_PROCESS_URL
from workers.model_registry import BUNDLED_MODEL_NAME


class WorkerSettings(BaseSettings):
    """Each field name is public, because it determines an `ECHOSWEEP_*` variable."""

    model_config = SettingsConfigDict(env_prefix="ECHOSWEEP_", env_ignore_empty=True, frozen=True)

    redis_url: SecretStr | None = Field(
        default=None,
        description="A `redis://` or `rediss://` URL with a percent-encoded password. When it is "
        "set, `serve` runs only the API.",
    )
    store: str = Field(
        default_factory=lambda: str(user_data_path("echosweep") / "store"),
        description="The directory or `s3://BUCKET/PREFIX` that holds jobs. On Linux the default "
        "is `~/.local/share/echosweep/store`.",
    )
    models: str | None = Field(
        default=None,
        description="A directory or `s3://BUCKET/PREFIX` of exported models. Each model is served "
        "under the name of its subdirectory.",
    )
    default_model: str = Field(
        default=BUNDLED_MODEL_NAME, description="The model for requests that specify none."
    )
    loaded_models: PositiveInt = Field(
        default=8, description="The maximum number of models that a worker keeps in memory."
    )

    engine: EngineName = Field(default="auto", description="The compute engine.")
    precision: Precision = Field(default="auto", description="The precision of the products.")
    device: str = Field(default="auto", description="`auto`, `cpu`, `cuda` or `cuda:N`.")
    threads: PositiveInt | None = Field(
        default=None,
        description="The thread count of each compute process. The default is the number of "
        "cores, or the container's CPU quota.",
    )
    precompile: bool = Field(
        default=True,
        description="Whether a reconstruction worker compiles its kernels when it starts, at low "
        "priority, instead of during its first job.",
    )

    max_cloud_bytes: PositiveInt = Field(
        default=CloudLimits.max_bytes,
        description="The maximum file size of a point cloud (status 413). Its decompressed size "
        "may be four times this.",
    )
    max_cloud_points: PositiveInt = Field(
        default=CloudLimits.max_points,
        description="The maximum point count of a point cloud (status 413).",
    )
    max_capture_bytes: PositiveInt = Field(
        default=CaptureLimits.max_bytes,
        description="The maximum file size of a capture (status 413).",
    )
    max_capture_bins: PositiveInt = Field(
        default=CaptureLimits.max_bins,
        description="The maximum of views × rows × columns × bins in a capture (status 413).",
    )
    max_capture_rays: PositiveInt = Field(
        default=CaptureLimits.max_rays,
        description="The maximum of (views + query views) × rows × columns (status 413).",
    )

    lease_seconds: int = Field(
        default=10,
        ge=3,
        description="The time after which an unresponsive process loses its work. It must be at "
        "least 3, and equal in all processes.",
    )
    job_stall_seconds: PositiveFloat = Field(
        default=1800,
        description="The time without a progress report after which a job counts as crashed.",
    )
    job_time_slice_seconds: PositiveFloat = Field(
        default=60,
        description="The minimum run time of a job before it yields its worker to another "
        "tenant's paused job. A job that has never started preempts it at the next checkpoint.",
    )
    drain_seconds: PositiveFloat = Field(
        default=20,
        description="The time at shutdown, after the lame duck period, for requests to finish and "
        "for a job to save a checkpoint.",
    )

    @property
    def queue_url(self) -> str:
        return self.redis_url.get_secret_value() if self.redis_url else IN_PROCESS_URL

    @property
    def embedded(self) -> bool:
        """Whether the queue, and therefore both workers, run in the API process."""
        return self.queue_url.startswith(IN_PROCESS_URL)

    @property
    def runtime(self) -> RuntimeOptions:
        return RuntimeOptions(self.engine, self.precision, self.device, self.threads)

    @property
    def cloud_limits(self) -> CloudLimits:
        return CloudLimits(self.max_cloud_bytes, self.max_cloud_points)

    @property
    def capture_limits(self) -> CaptureLimits:
        return CaptureLimits(self.max_capture_bytes, self.max_capture_bins, self.max_capture_rays)
