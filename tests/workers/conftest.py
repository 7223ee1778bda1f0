from tests.service.conftest import s3, shared_sandbox  # noqa: F401
