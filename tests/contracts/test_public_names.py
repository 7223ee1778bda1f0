"""Each recorded public name still exists, with its type and default."""

from tests.contracts import public_names


def assert_snapshot_holds(name, actual_lines):
    expected_lines = public_names.read_snapshot(name)
    assert expected_lines
    assert sorted(expected_lines - actual_lines) == []


def test_command_line_keeps_commands_and_flags():
    assert_snapshot_holds("command_line", public_names.describe_command_line())


def test_settings_keep_environment_variables():
    assert_snapshot_holds("settings", public_names.describe_settings())


def test_client_keeps_classes_methods_and_parameters():
    assert_snapshot_holds("client", public_names.describe_client())


def test_openapi_document_keeps_routes_and_schemas(http):
    assert_snapshot_holds("openapi", public_names.describe_openapi(http))


def test_metrics_keep_names_and_labels(http, new_job_id):
    assert_snapshot_holds("metrics", public_names.describe_metrics(http))


def test_outputs_keep_keys_headers_and_arrays(http, new_job_id):
    assert_snapshot_holds("outputs", public_names.describe_outputs(http, new_job_id))
