"""Python client of the echosweep LiDAR inference service."""

from echosweep_client.async_client import AsyncClient
from echosweep_client.client import Client
from echosweep_client.errors import (
    AuthError,
    ClientError,
    FolderError,
    InputError,
    JobError,
    NotFoundError,
    ServerWarning,
    UnavailableError,
    WaitTimeout,
)
from echosweep_client.options import ReconstructOptions, SegmentOptions
from echosweep_client.results import FolderReport, Job, Segmentation

__all__ = [
    "AsyncClient",
    "AuthError",
    "Client",
    "ClientError",
    "FolderError",
    "FolderReport",
    "InputError",
    "Job",
    "JobError",
    "NotFoundError",
    "ReconstructOptions",
    "SegmentOptions",
    "Segmentation",
    "ServerWarning",
    "UnavailableError",
    "WaitTimeout",
]
